#pragma once

#include <hvcore/half.hpp>

struct __half {
  hvcore::float16 value;
};

inline float __half2float(__half half) {
  return static_cast<float>(half.value);
}
inline __half __float2half_rn(float value) {
  return {hvcore::float16(value)};
}
