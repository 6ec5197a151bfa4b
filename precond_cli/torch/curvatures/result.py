"""What `curvature` found, as fields, as a report and as a picture."""

import os
from dataclasses import dataclass

from torch import Tensor

from precond_cli.display.pictures import drawing, require_drawable
from precond_cli.errors import InputError
from precond_cli.formats.storage.atomic import Drafts
from precond_cli.landscape.point import Kind
from precond_cli.torch.curvatures.lanczos import Density


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Curvature:
    kind: Kind
    reason: str
    value: float
    gradient_norm: float
    size: int  # The number of parameters.
    products: int  # Of the Hessian with a vector.
    largest: tuple[float, ...]  # The most extreme first, as for `smallest`.
    smallest: tuple[float, ...]
    largest_converged: tuple[bool, ...]
    smallest_converged: tuple[bool, ...]
    eigenvalues: tuple[float, ...] | None = None  # Largest first.
    too_small: int | None = None  # How many of them decide nothing.
    density: Density | None = None
    minimum_ratio: float | None = None
    minimum_ratio_error: float | None = None  # The true ratio is within this. 0 if it is exact.
    escape: list[Tensor] | None = None
    escape_step: float | None = None
    escape_drop: float | None = None

    def __repr__(self) -> str:
        method = "Lanczos" if self.eigenvalues is None else "the whole Hessian"
        title = f"Curvature in {self.size:,} parameters, from {method} ({self.products:,} products)"
        fields = {
            "loss": f"{self.value:.6g}",
            "gradient": f"of length {self.gradient_norm:.4g}",
            "largest": _marked(self.largest, self.largest_converged),
            "smallest": _marked(self.smallest, self.smallest_converged),
            "minimum ratio": self._ratio(),
            "verdict": self.kind.value,
            "because": self.reason,
        }
        if self.escape is not None:
            step, drop = self.escape_step, self.escape_drop
            fields["escape"] = f"a step of {step:.4g} lowers the loss by {drop:.4g}"
        lines = [title, *(f"  {name:<13}  {text}" for name, text in fields.items() if text)]
        if not all(self.largest_converged + self.smallest_converged):
            lines.append("~ marks a value that has not converged.")
        return "\n".join(lines)

    def _ratio(self) -> str:
        ratio, error = self.minimum_ratio, self.minimum_ratio_error
        if ratio is None or error is None:
            return ""
        if self.eigenvalues is None:
            return f"between {ratio - error:.3f} and {ratio + error:.3f}, as an estimate"
        positive = sum(value > 0 for value in self.eigenvalues)
        negative = sum(value < 0 for value in self.eigenvalues)
        zero = self.size - positive - negative
        doubt = f"; {self.too_small:,} too small to decide anything" if self.too_small else ""
        return f"{ratio:.3g} (+ / 0 / -: {positive} / {zero} / {negative}){doubt}"

    def plot(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Save the spectrum, or its estimated density, as a .png, .svg or .pdf."""
        path = os.fspath(path)
        require_drawable(path)
        if self.eigenvalues is None and self.density is None:
            raise InputError("there is no spectrum to plot", hint="leave out largest_only")
        from precond_cli.display import spectra

        with Drafts(force=force) as drafts, drawing(path, drafts) as figure:
            axes = figure.add_subplot(title=f"{self.size:,} parameters: {self.kind.value}")
            if self.eigenvalues is not None:
                label = f"minimum ratio {self.minimum_ratio:.3g}"
                spectra.draw_spectra(axes, [(label, self.eigenvalues)], total=1)
            elif self.density is not None:
                spectra.draw_density(
                    axes,
                    nodes=self.density.nodes,
                    counts=self.density.weights * self.size,
                    widths=abs(self.density.residuals),
                )
                converged = self.largest_converged + self.smallest_converged
                spectra.mark_eigenvalues(axes, self.largest + self.smallest, converged)


def _marked(values: tuple[float, ...], converged: tuple[bool, ...]) -> str:
    pairs = zip(values, converged, strict=True)
    return ", ".join(f"{value:.4g}" if is_sure else f"~{value:.4g}" for value, is_sure in pairs)
