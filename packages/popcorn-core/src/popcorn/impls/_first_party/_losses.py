from popcorn.impls._first_party._backend import add
from popcorn.plugin import Rule

_ROW_INDEX = "indexes a row in 32 bits, so takes widths up to 2**30"
_HIDDEN = Rule(_ROW_INDEX, lambda hidden: hidden <= 2**30)
_VOCAB = Rule(_ROW_INDEX, lambda vocab: vocab <= 2**30)

add("cross_entropy", _VOCAB)
add("grpo", _VOCAB)
add("grpo_offpolicy", _VOCAB)
add("jsd")
add("kl_div")
add("linear_cross_entropy", _VOCAB)
add("linear_jsd", _VOCAB)
add("linear_kl_div", _VOCAB)
add("logsumexp", _HIDDEN)
add("selective_log_softmax", _VOCAB)
add("softmax", _HIDDEN)
add("sparsemax", _HIDDEN)
add("tvd")
