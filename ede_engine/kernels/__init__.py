"""numba kernels that bin features, score trees and apply early exit."""
