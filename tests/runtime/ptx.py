"""Runs the few PTX instructions of the index kernel on host memory, one thread after another."""

import ctypes
import operator
import re

ARITHMETIC = {
    **dict.fromkeys(("mov", "cvt", "cvta"), lambda a: a),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: int(a / b),
    "rem": lambda a, b: a - int(a / b) * b,
}
LOADS = {"s32": ctypes.c_int32, "s64": ctypes.c_int64}


def kernel(source, threads, failures):
    """A body for the stand-in driver. The message of each assertion that fails is added to `failures`."""
    strings = {name: bytes(eval(data)[:-1]).decode() for name, data in re.findall(r"(\w+)\[\d+\] = {(.*?)}", source)}
    header, body = source.split(".entry")[1].split("{", 1)
    lines = [words for line in body.splitlines() if (words := re.findall(r"[@!%\w.:/]+", line))]
    labels = {words[0][:-1]: n for n, words in enumerate(lines) if words[0].endswith(":")}

    def thread(state):
        def value(word):
            return state[word] if word in state else int(word)

        n = 0
        while True:
            words, n = lines[n], n + 1
            if words[0][0] == "@":
                if state[words[0].lstrip("@!")] == ("!" in words[0]):
                    continue
                words = words[1:]
            (name, *kinds), operands = words[0].split("."), words[1:]
            if name == "ret":
                return
            if name == "bra":
                n = labels[operands[0]]
            elif name == "call":
                failures.add(state[operands[1]])
            elif name == "setp":
                found = getattr(operator, kinds[0])(*map(value, operands[1:3]))
                joined = getattr(operator, f"{kinds[1]}_")(found, value(operands[3])) if operands[3:] else found
                state[operands[0]] = joined
            elif name in ("ld", "st"):
                given = value(operands[1])
                state[operands[0]] = given if kinds[0] == "param" else LOADS[kinds[0]].from_address(given).value
            elif name in ARITHMETIC:
                state[operands[0]] = ARITHMETIC[name](*map(value, operands[1:]))
            else:
                assert name in ("", "//") or name.endswith(":"), words

    def check_indices(blocks, *arguments):
        given = strings | dict(zip(re.findall(r"s64 (\w+)", header), arguments, strict=True))
        for index in range(blocks * threads):
            thread(given | {"%ctaid.x": index // threads, "%nctaid.x": blocks, "%tid.x": index % threads})

    return check_indices
