"""What a competent user would write instead: batched, on the smaller side, in R's own type."""

ALPHA = 0.1


def with_numpy(R, xp):
    """Also for CuPy."""
    N, D = R.shape[-2:]
    K = R @ R.mT if N <= D else R.mT @ R
    lam = ALPHA * xp.trace(K, axis1=-2, axis2=-1)[..., None, None] / (N * D)
    S = xp.linalg.inv(K / (N - 1) + lam * xp.eye(min(N, D), dtype=R.dtype))
    Q = S @ R if N <= D else R @ S
    gamma = (R * Q).sum(axis=-1, keepdims=True)
    Q *= 1 + gamma / (N - 1 - gamma)
    return Q


def with_torch(R):
    import torch

    N, D = R.shape[-2:]
    K = R @ R.mT if N <= D else R.mT @ R
    lam = ALPHA * K.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None] / (N * D)
    eye = torch.eye(min(N, D), dtype=R.dtype, device=R.device)
    L = torch.linalg.cholesky(K / (N - 1) + lam * eye)
    W = torch.linalg.solve_triangular(L, eye, upper=False)
    Q = W.mT @ W @ R if N <= D else R @ (W.mT @ W)
    gamma = (R * Q).sum(dim=-1, keepdim=True)
    return Q * (1 + gamma / (N - 1 - gamma))


def with_jax(dtype, explicit_inverse):
    """A compiled function of a stack, which computes in `dtype` and never in TF32."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.linalg import cho_factor, cho_solve

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")

    def one(given):
        R = given.astype(dtype)
        N, D = R.shape
        X, eye = R if N <= D else R.T, jnp.eye(min(N, D), dtype=dtype)
        K = X @ X.T
        factor = cho_factor(K / (N - 1) + ALPHA * jnp.trace(K) / (N * D) * eye, lower=True)
        Q = cho_solve(factor, eye) @ X if explicit_inverse else cho_solve(factor, X)
        Q = Q if N <= D else Q.T
        gamma = (R * Q).sum(axis=1, keepdims=True)
        return (Q * (1 + gamma / (N - 1 - gamma))).astype(given.dtype)

    return jax.jit(jax.vmap(one))
