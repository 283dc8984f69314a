import torch

from rayllm.engine.ops.elementwise import fp8


def noise(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape, device="cuda") * scale).to(dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def assert_rounded(actual, exact, roundings=1):
    """Within so many roundings of each number, or of a typical one where it is the smaller."""
    exact = exact.double()
    allowed = roundings * torch.finfo(actual.dtype).eps * (exact.abs() + exact.square().mean().sqrt())
    error = (actual.double() - exact).abs()
    assert actual.shape == exact.shape
    wrong = (~(error <= allowed)).nonzero()
    assert not len(wrong), f"{len(wrong)} wrong, from {wrong[0].tolist()} to {wrong[-1].tolist()}; {error.max()=}"


def assert_quantized(actual, whole, scale):
    (values, scales), expected = fp8.split(actual), fp8.split(fp8.quantize_reference(whole, scale))
    assert scales.equal(expected[1]) and values.float().equal(expected[0].float())
