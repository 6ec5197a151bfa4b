"""The preconditioner, its verification and its spectra. No I/O. Start at `core.py`.

R is N×D with rows r_n, and t = trace(RᵀR). The definition is

    p_n = (λI + Σ_{m≠n} r_m r_mᵀ/(N−1))⁻¹ r_n

The code multiplies through by N−1, so that it works with

    μ = (N−1) λ                         the shift
    A_n = μI + Σ_{m≠n} r_m r_mᵀ         u_n = A_n⁻¹ r_n = p_n/(N−1)
    K = RRᵀ if N ≤ D, else RᵀR          the Gram matrix of the smaller side
    G = λI + K/(N−1)                    the smoothed matrix, whose eigenvalues are reported
    S = (μI + K)⁻¹                      Y = S R if N ≤ D, else R S
    h_n = r_nᵀ y_n = γ_n/(N−1)          the leverage of row n
    β_n = 1/(1 − h_n)                   u_n = β_n y_n, by Sherman–Morrison

A matrix with N ≤ D is *wide*, and any other is *tall*. Matrices come in stacks of B.
"""
