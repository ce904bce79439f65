// Arithmetic on four numbers at a time, and their rounding to BF16.
#pragma once

#include "cuda/ptx.cuh"

__device__ inline float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

__device__ inline uint2 pack_quad(float4 x) {
  return {pack_pair(x.x, x.y), pack_pair(x.z, x.w)};
}

__device__ inline void store_quad(bf16 *to, float4 quad) {
  *reinterpret_cast<uint2 *>(to) = pack_quad(quad);
}

__device__ inline float4 widen_quad(uint2 pairs) {
  return {first_of(pairs.x), second_of(pairs.x), first_of(pairs.y), second_of(pairs.y)};
}
