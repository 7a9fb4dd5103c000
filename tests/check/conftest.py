import pytest

triton = pytest.importorskip("triton")


@pytest.fixture
def problems():
    """The overflow analysis of one launch, from Triton's front end alone, which takes milliseconds."""
    import torch
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime.jit import mangle_type

    from anymoe.check.overflow import analyse
    from anymoe.check.triton_internals import bind, make_variant
    from anymoe.targets import TARGETS

    target = GPUTarget("cuda", 90, 32)
    backend = make_backend(target)
    options = backend.parse_options({"enable_fp_fusion": True})

    def find(kernel, grid, *args, **constants):
        named = dict(zip(kernel.arg_names, args, strict=False))
        types = {
            name: mangle_type(torch.empty(0, dtype=x.dtype) if torch.is_tensor(x) else x) for name, x in named.items()
        }
        source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
            kernel, types | dict.fromkeys(constants, "constexpr"), constants
        )
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        text = str(source.make_ir(target, options, functions, backend.get_module_map(), context))
        parameters = bind(make_variant(source, {"enable_fp_fusion": True}, TARGETS["sm_90"]), named)
        return analyse(text, [parameter.value for parameter in parameters], (*grid, 1, 1)[:3])

    return find
