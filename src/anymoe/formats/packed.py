"""A frozen stack of weights in FP4, INT4 or FP8."""

import torch
from torch import Tensor

from anymoe.formats.codes import FORMATS, Codes, decode, find_format
from anymoe.private.torch import UncastBuffers

_ALL = slice(None)


class Packed(UncastBuffers):
    """Stands for weights [E,N,K], each `(code - zero) * scale * global scale`. It moves as a module does, never cast.

    Attributes:
        format: "nvfp4", "mxfp4", "int4", "fp8_block" or "mxfp8".
        codes: uint8. For four bits [E,N,K/2], the even weight in the low nibble; for FP8 [E,N,K], e4m3fn bytes.
        scales: [E,N,ceil(K/block)]. e4m3fn bytes for "nvfp4" (block 16), E8M0 bytes for "mxfp4" and "mxfp8" (32), fp32
            for "fp8_block" (128), and bf16, fp16 or fp32 for "int4" (32, 64 or 128, as the shapes say).
        global_scales: fp32 [E,N] for "nvfp4", else None. One a row, so that gate and up keep their own.
        zeros: for "int4", whose codes are unsigned, uint8 up to 16 in the shape of `scales`, or None for 8.
    """

    codes: Tensor
    scales: Tensor
    global_scales: Tensor | None
    zeros: Tensor | None

    def __init__(
        self,
        format: str,
        codes: Tensor,
        scales: Tensor,
        global_scales: Tensor | None = None,
        *,
        zeros: Tensor | None = None,
    ) -> None:
        super().__init__()
        find_format(format)
        self.format = format
        for name, tensor in (("codes", codes), ("scales", scales), ("global_scales", global_scales), ("zeros", zeros)):
            self.register_buffer(name, tensor.detach().contiguous() if isinstance(tensor, Tensor) else tensor)
        self.check()

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.as_codes().shape)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def block(self) -> int:
        return self.as_codes().block

    def as_codes(self) -> Codes:
        return Codes(self.format, self.codes, self.scales, self.zeros if self.format == "int4" else self.global_scales)

    def unpack(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The weights [E,N,K]."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}, but must be a floating-point torch.dtype")
        out, stack = self.codes.new_empty(self.shape, dtype=dtype), self.as_codes()
        for expert in range(len(out)):  # one at a time, since decoding takes several times the memory
            out[expert : expert + 1] = decode(stack.experts(expert, 1), dtype)
        return out

    def select(self, experts: slice = _ALL, rows: slice | Tensor = _ALL, columns: slice = _ALL) -> "Packed":
        """A copy of a part. The columns must start and end where scale blocks do."""
        (start, stop, step), block = columns.indices(self.shape[2]), self.block
        if step != 1 or start % block or (stop % block and stop != self.shape[2]):
            raise ValueError(
                f"columns are {start} to {stop}, but {self.format} can be cut only at multiples of {block}"
            )
        per_byte = FORMATS[self.format].per_byte
        codes = self.codes[experts, :, start // per_byte : stop // per_byte]
        blocks = slice(start // block, -(-stop // block))
        global_scales = None if self.global_scales is None else self.global_scales[experts][:, rows].clone()
        scales, zeros = (
            None if tensor is None else tensor[experts, :, blocks][:, rows].clone()
            for tensor in (self.scales, getattr(self, "zeros", None))
        )
        return Packed(self.format, codes[:, rows].clone(), scales, global_scales, zeros=zeros)  # type: ignore[arg-type]

    def check(self) -> None:
        """Refuse tensors that do not fit together, and NaN, which the kernels' decoders would read as a number."""
        kind, codes = FORMATS[self.format], self.codes
        if not isinstance(codes, Tensor) or codes.ndim != 3:
            got = f"has shape {list(codes.shape)}" if isinstance(codes, Tensor) else "is missing"
            raise ValueError(f"codes {got}, but must be [E,N,K{'/2' * (kind.per_byte - 1)}]")
        E, N, K = self.shape
        if K % kind.multiple:
            raise ValueError(f"rows hold {K} weights, but {self.format} needs a multiple of {kind.multiple}")
        needs = {"codes": (codes.shape, torch.uint8), "scales": ((E, N, -(-K // kind.block)), kind.scale_dtype)}
        if isinstance(self.scales, Tensor) and self.scales.ndim and self.scales.dtype in kind.scale_dtypes:
            needs["scales"] = (E, N, -(-K // self.block)), self.scales.dtype
        if self.format == "nvfp4":
            needs["global_scales"] = ((E, N), torch.float32)
        elif self.format == "int4" and self.zeros is not None:
            needs["zeros"] = needs["scales"][0], torch.uint8
        for name in ("global_scales", "zeros"):
            if name not in needs and getattr(self, name, None) is not None:
                raise ValueError(f"{name} is given, but {self.format} has none")
        for name, (shape, dtype) in needs.items():
            tensor, wanted = getattr(self, name), f"{dtype} {list(shape)} on {codes.device}"
            got = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            if got != wanted:
                raise ValueError(f"{name} is {got}, but must be {wanted} for {self.format}")
            if not tensor.is_contiguous():
                raise ValueError(f"{name} has strides {list(tensor.stride())}, but must be contiguous")
            if tensor.is_meta or not tensor.numel():
                continue
            if name == "zeros" and tensor.max() > 16:
                raise ValueError(f"zeros holds {int(tensor.max())}, but must be at most 16")
            if self._holds_nan(name, tensor):
                raise ValueError(f"{name} holds NaN or infinity, but {self.format} weights must be finite")

    def _holds_nan(self, name: str, tensor: Tensor) -> bool:
        if tensor.is_floating_point():
            return not tensor.isfinite().all()
        if name == "codes" and FORMATS[self.format].per_byte == 2:
            return False
        # NaN is 0xFF, and in e4m3fn also 0x7F: the largest unsigned byte and the largest signed one.
        e4m3 = name == "codes" or self.format == "nvfp4"
        return bool(tensor.max() == 255 or (e4m3 and tensor.view(torch.int8).max() == 127))

    def extra_repr(self) -> str:
        return f"{self.format!r}, shape={list(self.shape)}"

    def after_loading(self) -> None:
        if len({buffer.device for buffer in self.buffers()}) == 1:  # not while it is filled a tensor at a time
            self.check()
