import pytest

triton = pytest.importorskip("triton")


@pytest.fixture
def problems():
    """The overflow analysis of one launch, from Triton's front end alone, which takes milliseconds."""
    import torch
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime.jit import mangle_type

    from anymoe.check.overflow import analyse
    from anymoe.check.triton_internals import bind, make_variant, translate_variant
    from anymoe.targets import TARGETS

    def find(kernel, grid, *args, **constants):
        named = dict(zip(kernel.arg_names, args, strict=False))
        types = {
            name: mangle_type(torch.empty(0, dtype=x.dtype) if torch.is_tensor(x) else x) for name, x in named.items()
        }
        source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
            kernel, types | dict.fromkeys(constants, "constexpr"), constants
        )
        variant = make_variant(source, {"enable_fp_fusion": True}, TARGETS["sm_90"])
        values = [parameter.value for parameter in bind(variant, named)]
        return analyse(translate_variant(variant, TARGETS["sm_90"]).ir, values, (*grid, 1, 1)[:3])

    return find
