"""What the tests share."""

import importlib.util
import sys

# Where the benchmarks' peers have installed scikit-learn, xgboost would be slow to import.
if importlib.util.find_spec("sklearn"):
    sys.modules.setdefault("sklearn", None)
