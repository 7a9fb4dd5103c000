"""Importing this makes Triton's interpreter work out each fact about types once, which is most of what it does.

Triton's own code still gives every first answer and every error, and computes every value.
"""

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def remember(owner, name, key):
    function, answers = getattr(owner, name), {}

    def remembered(*arguments, **keywords):
        if (answer := answers.get(known := key(*arguments, **keywords))) is None:
            answer = answers[known] = function(*arguments, **keywords)
        return answer

    setattr(owner, name, remembered)


remember(interpreter, "_get_np_dtype", lambda kind: kind.name)
remember(tl.block_type, "with_element_ty", lambda block, element: (block.name, element.name))
remember(TritonSemantic, "scalar_constant", lambda _, value, dtype: (repr(value), dtype and dtype.name))

make_tensor, tensor_fields = tl.tensor.__init__, {}
broadcast, broadcasts = TritonSemantic.broadcast_impl_value, {}
promote, promotions = TritonSemantic.binary_op_type_checking_impl, {}
cast = TritonSemantic.cast


def remember_tensor_fields(self, handle, type):
    if (fields := tensor_fields.get(type.name)) is None:
        make_tensor(self, handle, type)
        fields = tensor_fields[type.name] = vars(self).copy()
    self.__dict__ = fields | {"handle": handle}


def remember_broadcast(self, lhs, rhs):
    if (results := broadcasts.get(key := (lhs.type.name, rhs.type.name))) is None:
        pair = broadcast(self, lhs, rhs)
        broadcasts[key] = [(x.type, tuple(map(int, x.shape))) for x in pair]
        return pair
    return spread(lhs, *results[0]), spread(rhs, *results[1])


def remember_promotion(self, lhs, rhs, *flags, **keywords):
    left = lhs.type.name if type(lhs) is tl.tensor else repr(lhs)
    right = rhs.type.name if type(rhs) is tl.tensor else repr(rhs)
    if (results := promotions.get(key := (left, right, flags, *keywords.items()))) is None:
        pair = promote(self, lhs, rhs, *flags, **keywords)
        promotions[key] = [(x.type, tuple(map(int, x.shape))) for x in pair]
        return pair
    return promoted(self, lhs, *results[0]), promoted(self, rhs, *results[1])


def promoted(semantic, value, kind, shape):
    if type(value) is not tl.tensor:
        value = semantic.scalar_constant(value, kind.scalar)
    elif value.dtype.name != kind.scalar.name:
        value = cast(semantic, value, kind.scalar)
    return spread(value, kind, shape)


def cast_unless_equal(self, input, dst_ty, fp_downcast_rounding=None):
    return input if input.dtype is dst_ty else cast(self, input, dst_ty, fp_downcast_rounding)


def spread(tensor, kind, shape):
    if tensor.type.name == kind.name:
        return tensor
    data = np.empty(shape, tensor.handle.data.dtype if tensor.type.is_block() else interpreter._get_np_dtype(kind))
    data[...] = tensor.handle.data
    return tl.tensor(interpreter.TensorHandle(data, tensor.handle.dtype.scalar), kind)


tl.tensor.__init__ = remember_tensor_fields
TritonSemantic.broadcast_impl_value = remember_broadcast
TritonSemantic.binary_op_type_checking_impl = remember_promotion
TritonSemantic.cast = cast_unless_equal
