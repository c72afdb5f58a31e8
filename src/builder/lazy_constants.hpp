#pragma once

#include "graph/graph.hpp"
#include "graph/lazy_tensor.hpp"

// Constants that stay unmade while they are reshaped, transposed and widened, so that weights reach a back end as they
// were stored.
namespace anybatch {

Value lazy_constant(const Type& type, LazyTensor::Recipe recipe);

/// Null unless `value` is a constant that is stored in a few bits.
const StoredCodes* stored_codes(const Value& value);

/// A lazy constant as a plain one, which it does not keep in memory itself. Anything else as it is.
Value made(const Value& value);

/// What an operator of constants comes to, if that can be lazy as its operand is. Else null.
Value folded_lazily(const Value& value);

/// A cast after which kernels may still take codes, and so leave out the rounding of weights to a 16-bit type.
Value cast_keeping_codes(const Value& x, DType dtype);

}  // namespace anybatch
