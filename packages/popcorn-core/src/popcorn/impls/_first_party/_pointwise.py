from popcorn.impls._first_party._backend import add

add("rope")
add("swiglu")
