"""What a user would write: python sympy_solve.py LOSS LO HI. Prints a line for each point."""

import signal
import sys

import sympy

PATIENCE_SECONDS = 20


def give_up(*_):
    print(f"gave up after {PATIENCE_SECONDS} s")
    sys.exit()


signal.signal(signal.SIGALRM, give_up)
signal.alarm(PATIENCE_SECONDS)

loss, low, high = sympy.sympify(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
variables = sorted(loss.free_symbols, key=str)
hessian = sympy.hessian(loss, variables)
try:
    solutions = sympy.solve([loss.diff(v) for v in variables], variables, dict=True)
except NotImplementedError:
    print("gave up")
    sys.exit()
seen = set()  # `solve` can return one point several times.
for solution in solutions:
    if len(solution) < len(variables):
        print("family", solution)
        continue
    point = tuple(complex(solution[v]) for v in variables)
    if point not in seen and all(abs(x.imag) < 1e-9 and low <= x.real <= high for x in point):
        seen.add(point)
        at = {v: x.real for v, x in zip(variables, point, strict=True)}
        print(at, hessian.subs(at).evalf().eigenvals())
