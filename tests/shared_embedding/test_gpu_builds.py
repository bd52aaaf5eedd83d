import pytest
import torch

from distembed import flags
from distembed.inference.shared_modules import pack
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import shared_lookup

offline = pytest.importorskip("tests.support.offline", reason="needs Triton")


def check_builds(cases):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with flags.override(backend="triton"), offline.record() as launches:
        for bits, symmetric, dtype, counts in cases:
            layout = Layout(16, 768, bits, 32, symmetric)
            packed = pack(torch.ones(16, 768, device=device), layout)
            shared_lookup(packed, torch.tensor([3], device=device), *layout)
            for tokens in counts:
                shared_linear(packed, torch.ones(tokens, 768, dtype=dtype, device=device), *layout)
    builds = offline.build(launches)
    assert {built.name for built in builds} == {"read_rows", "multiply_few", "multiply_many"}
    for built in builds:
        assert built.spilled == 0, built
        if built.name == "multiply_few":
            assert min(built.load_bits("tl.load(first")) >= 64, built
        if built.name == "multiply_many" and built.launch.arguments[0].dtype != torch.float32:
            assert "mma" in built.assembly or "mfma" in built.assembly, built


def test_the_kernels_build_for_real_gpus():
    check_builds([(4, False, torch.bfloat16, (1, 64))])


@pytest.mark.slow
def test_every_width_of_code_builds():
    dtypes = torch.float32, torch.float16
    check_builds([(bits, bits % 3 == 0, dtypes[bits // 2 % 2], (1, 8, 64)) for bits in range(1, 9)])
