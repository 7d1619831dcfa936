"""Exact path-dependent SHAP values of tree ensembles, by Gauss-Radau quadrature.

Let every feature be known, independently, with probability t. A feature's Shapley value is the integral,
over t from 0 to 1, of the derivative of the expected output by that feature's probability. The integrand is
a polynomial of degree below the number d of distinct features on a path, so d // 2 points are exact.

The kernels evaluate the derivative in reverse mode. Each split has a light child, which has the smaller
cover, and a heavy child. With

    r      the light child's fraction of the split's cover
    z      the product of the cover fractions of the earlier edges on the path that test the same feature
    delta  1 - r if the row goes to the light child, -r if it goes to the heavy child, and 0 if it
           left the path at an earlier edge of the same feature
    f      t + (1 - t) * z

the probability of taking the light child is `p = r + delta * t / f`. A downward pass multiplies these into
the probability `reach` of each split. An upward pass computes each subtree's expected value, and the split
adds `reach * (light_value - heavy_value) * delta * z / f**2` to its feature's derivative.

Subtree values are relative to the leaf reached by taking only heavy children. So leaves hold 0, and neither
a large common offset nor a rare extreme leaf costs float32 precision.
"""
