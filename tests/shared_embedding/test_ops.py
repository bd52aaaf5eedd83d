import pytest
import torch

from distembed import flags
from distembed.inference.shared_modules import pack
from distembed_kernels.panels import Layout
from distembed_kernels.shared_linear import shared_linear
from distembed_kernels.shared_lookup import shared_lookup
from tests.shared_embedding.oracle import dequantized


class Matrix:
    """A packed buffer and the values that it must hold, with the rows that trouble a quantiser."""

    def __init__(self, layout, device="cpu"):
        torch.manual_seed(layout.bits)
        weight = torch.randn(layout.rows, layout.width)
        if layout.rows > 8:
            weight[1], weight[2], weight[3], weight[4] = 0, weight[2].abs() + 1, -weight[3].abs(), 0.7
            weight[5] *= 1e-39
            weight[6] = torch.arange(layout.width) % 16 - torch.arange(layout.width) % 2 * 0.5  # ties
            weight[6, ::16] = 15
        self.layout, self.weight, self.values = layout, weight, dequantized(weight, *layout[2:])
        self.packed = pack(weight.to(device), layout)

    def check_lookup(self, ids):
        assert torch.equal(shared_lookup(self.packed, ids, *self.layout).cpu(), self.values[ids.cpu()])

    def check_linear(self, x):
        """The error is that of float32 sums at the size of the row's weights."""
        found, exact = shared_linear(self.packed, x, *self.layout).cpu(), x.cpu().double()
        bound = 3e-7 * exact.abs().sum(1, keepdim=True) * self.weight.abs().amax(1) + 1e-30
        assert found.dtype == torch.float32 and found.shape == bound.shape
        assert ((found - exact @ self.values.double().T).abs() <= bound).all()
        return found


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width_of_code(backend, bits, symmetric):
    layout = Layout(19, 96, bits, 48 if symmetric else 32, symmetric)
    matrix = Matrix(layout, backend)
    ids = torch.tensor([18, 0, 1, 2, 3, 4, 5, 6, 15, 16, 0])
    matrix.check_lookup(ids.to(backend))
    for tokens in (1, 6):
        x = torch.randn(tokens, 96, device=backend)
        matrix.check_linear(x)


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [
        (Layout(1, 16, 4, 16, False), 3),
        (Layout(17, 448, 3, 64, False), 2),
        (Layout(70, 32, 4, 32, True), 70),
        (Layout(20, 384, 8, 384, False), 5),
    ],
)
def test_shapes_that_fill_no_tile(backend, layout, tokens):
    matrix = Matrix(layout, backend)
    ids = torch.arange(layout.rows, dtype=torch.int32, device=backend)
    matrix.check_lookup(ids)
    x = torch.randn(tokens, layout.width, device=backend)
    matrix.check_linear(x)


@pytest.mark.parametrize("name", ["reference", "numba"])
def test_many_chunks_and_tasks_on_any_number_of_threads(name):
    layout = Layout(1101, 1024, 4, 1024, False)
    matrix = Matrix(layout)
    x, before, results = torch.randn(131, 1024) + 3, torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with flags.override(backend=name):
                matrix.check_lookup(torch.arange(1101))
                results.append(matrix.check_linear(x))
    finally:
        torch.set_num_threads(before)
    assert name == "reference" or torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_and_strided_inputs(backend, dtype):
    layout = Layout(19, 32, 4, 32, False)
    matrix = Matrix(layout, backend)
    for tokens in (1, 5):
        x = torch.randn(32, 2 * tokens, device=backend).to(dtype).T[::2]
        matrix.check_linear(x)
    ids = torch.arange(19, device=backend)[1::3]
    matrix.check_lookup(ids)


def test_a_nan_stays_in_its_token(backend):
    layout = Layout(19, 32, 4, 32, False)
    packed = Matrix(layout, backend).packed
    x = torch.randn(6, 32, device=backend)
    x[2, 7] = torch.nan
    assert shared_linear(packed, x, *layout).isnan().sum(1).tolist() == [0, 0, 19, 0, 0, 0]


def test_gradient_of_the_input():
    layout = Layout(600, 32, 4, 32, False)
    matrix = Matrix(layout)
    x, grad = torch.randn(3, 32, requires_grad=True), torch.randn(3, 600)
    shared_linear(matrix.packed, x, *layout).backward(grad)
    torch.testing.assert_close(x.grad, grad @ matrix.values, rtol=1e-5, atol=1e-4)


def test_arguments_that_would_read_outside_the_buffer_raise():
    layout = Layout(19, 32, 4, 32, False)
    packed = Matrix(layout).packed
    ids, x = torch.tensor([1]), torch.zeros(1, 32)
    for op, operand in ((shared_lookup, ids), (shared_linear, x)):
        for buffer in (packed[:-1], packed.char(), packed[:1].expand(len(packed))):
            with pytest.raises(ValueError, match="contiguous uint8"):
                op(buffer, operand, *layout)
        with pytest.raises(ValueError, match="contiguous uint8"):
            op(packed, operand, *layout._replace(rows=33))
    with pytest.raises(IndexError, match="found id 19"):  # the panel's padding is no row
        shared_lookup(packed, ids * 19, *layout)
    with pytest.raises(ValueError, match="int32 or int64"):
        shared_lookup(packed, ids.float(), *layout)
    with pytest.raises(ValueError, match=r"\[tokens, 32\]"):
        shared_linear(packed, x[:, :16], *layout)


def test_opcheck():
    layout = Layout(19, 32, 4, 32, False)
    packed = Matrix(layout).packed
    torch.library.opcheck(shared_lookup, (packed, torch.tensor([3, 18]), *layout))
    torch.library.opcheck(shared_linear, (packed, torch.randn(2, 32, requires_grad=True), *layout))


def test_the_stored_format_stays_as_it_is():
    weight = torch.tensor([[0, 1, 2, 3, 0.5, 1.5, 2.5, 6] + [-1] * 8])
    packed = bytes(pack(weight, Layout(1, 16, 3, 16, False)).tolist())
    assert packed[:24].hex(" ", 4) == "01000000 01000000 10000000 03000000 10000000 00000000"
    scale, words, zero = packed[64:68], packed[128:130] + packed[160:162] + packed[192:194], packed[224]
    assert (scale.hex(), zero, len(packed)) == ("0000803f", 1, 240)
    assert int.from_bytes(words, "little") == 0o73314321
