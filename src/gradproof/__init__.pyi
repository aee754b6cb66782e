from .errors import FormulaError as FormulaError
from .errors import UsageError as UsageError
from .symbolic.derivation import Derivation as Derivation
from .symbolic.derivation import derive as derive
