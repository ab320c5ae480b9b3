"""The names of the kinds of layer. support/kinds.py has the rules."""

from cnnlab.support.kinds import Naming
from cnnlab.support.kinds import as_saved as as_saved

# Those of the first release. Never add to them: users may own any other name by now.
FIRST_KINDS = frozenset(
    {"conv", "dense", "batchnorm", "maxpool", "avgpool", "global_avgpool", "residual"}
    | {"relu", "leaky_relu", "gelu", "sigmoid", "tanh", "softmax"}
    | {"flatten", "dropout", "scale", "product"}
)
NAMING = Naming("layer", "kind of layer", FIRST_KINDS)
exact_name = NAMING.exact_name
find = NAMING.find
