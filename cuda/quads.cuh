// Four numbers at a time, as floats or as BF16.
#pragma once

#include "cuda/ptx.cuh"

__device__ inline uint2 pack_quad(float4 quad) {
  return {pack_pair(quad.x, quad.y), pack_pair(quad.z, quad.w)};
}

__device__ inline float4 widen_quad(uint2 quad) {
  return {first_of(quad.x), second_of(quad.x), first_of(quad.y), second_of(quad.y)};
}

__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float4 operator*(float4 a, float b) {
  return a * float4{b, b, b, b};
}

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float sum_of(float4 quad) {
  return (quad.x + quad.y) + (quad.z + quad.w);
}

// The floats from `column` on, or zeros if the row ends before it.
__device__ inline float4 quad_or_zeros(const float *row, int column, int size) {
  return column < size ? *reinterpret_cast<const float4 *>(row + column) : float4{};
}
