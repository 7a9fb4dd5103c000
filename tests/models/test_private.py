"""A release of transformers or accelerate that lacks one of the private names that we use."""

import pkgutil
import runpy

import accelerate.hooks
import pytest

import anymoe.private.accelerate
from anymoe.models import private

LACKS = r"anymoe needs {0}\.\S*{1}, which {0} \d\S* lacks: upgrade anymoe"


def look_up():
    return runpy.run_path(private.__file__)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("transformers.integrations.moe", "_default_apply_gate"),
        ("transformers.models.mixtral.modeling_mixtral:MixtralExperts", "_apply_gate"),
        ("transformers:PreTrainedConfig", "_experts_implementation"),
        ("transformers:GenerationMixin", "_update_model_kwargs_for_generation"),
        ("transformers.core_model_loading", "rename_source_key"),
        ("transformers.quantizers:HfQuantizer", "_process_model_before_weight_loading"),
    ],
)
def test_a_missing_name_is_a_clear_error(monkeypatch, owner, name):
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with pytest.raises(ImportError, match=LACKS.format("transformers", name)):
        look_up()


@pytest.mark.parametrize("name", ["_hf_hook", "_old_forward"])
def test_an_attribute_that_accelerate_no_longer_sets(monkeypatch, name):
    def add_hook(module, hook, usual=accelerate.hooks.add_hook_to_module):
        delattr(usual(module, hook), name)
        return module

    monkeypatch.setattr(accelerate.hooks, "add_hook_to_module", add_hook)
    with pytest.raises(ImportError, match=LACKS.format("accelerate", name)):
        runpy.run_path(anymoe.private.accelerate.__file__)
