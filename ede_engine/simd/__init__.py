"""Portable SIMD vector types and operations, emitted as LLVM IR."""
