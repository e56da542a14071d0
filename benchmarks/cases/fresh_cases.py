"""Model-labelled runs written without sight of the rules: ``python score.py fresh_cases``.

Two healthy runs download small pretrained models from Hugging Face on first use.
"""

from case import Case
from fresh_faulty import FAULTY
from fresh_healthy import HEALTHY

CASES: list[Case] = [*FAULTY, *HEALTHY]
