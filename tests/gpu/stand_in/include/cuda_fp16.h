#pragma once

#include <hvcore/half.hpp>

using __half = hvcore::float16;

inline float __half2float(__half value) {
  return static_cast<float>(value);
}
inline __half __float2half_rn(float value) {
  return __half(value);
}
