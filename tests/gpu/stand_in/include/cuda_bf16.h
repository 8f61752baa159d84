#pragma once

#include <hvcore/half.hpp>

struct __nv_bfloat16 {
  hvcore::bfloat16 value;
};

inline float __bfloat162float(__nv_bfloat16 half) {
  return static_cast<float>(half.value);
}
inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  return {hvcore::bfloat16(value)};
}
