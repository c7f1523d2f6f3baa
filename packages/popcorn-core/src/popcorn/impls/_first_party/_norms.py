from popcorn.impls._first_party._backend import add
from popcorn.plugin import Rule

_ONE_BLOCK = Rule("holds a row in one program, so takes widths from 1 to 32768", lambda hidden: 0 < hidden <= 32768)

add("add_rms_norm", _ONE_BLOCK)
add("layer_norm", _ONE_BLOCK)
add("rms_norm", _ONE_BLOCK)
