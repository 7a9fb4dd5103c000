import os

import pytest


@pytest.fixture(params=["collective", pytest.param("peer", marks=pytest.mark.kernels)])
def transport(request):
    if request.param == "collective" and os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("it runs no kernel")
    return request.param
