"""Rules that rewrite a call which the runtime cannot run, or runs slowly, into calls that it runs well.

Each file holds one family and registers it on import. ``legalize/legalizer.py`` applies them.
"""

from exportslim.lowering.legalize.rules import (  # noqa: F401
    attention,
    bessel,
    complex_numbers,
    data_dependent,
    detection,
    experts,
    fake_quantization,
    fourier,
    generic,
    matrices,
    memory,
    movement,
    orthogonal_polynomials,
    pooling,
    random_numbers,
    recurrent,
    repairs,
    resampling,
    scans,
    scattering,
    singular_values,
    sorting,
    special,
    speed,
    volumes,
)
