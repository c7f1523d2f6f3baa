from popcorn.impls._first_party._backend import add

add("cross_entropy")
add("softmax")
