"""One PTX instruction as C. Each rule matches a whole opcode, so an unknown modifier is refused too."""

import re

INT, BITS, FLOAT = r"[us](?:8|16|32|64)", r"b(?:8|16|32|64)", r"(?:b?f16|f32|f64)"
ANY = f"(?:{INT}|{BITS}|{FLOAT}|pred)"
# Threads run one at a time, so neither ordering nor caching changes a result.
ORDER = r"(?:\.(?:volatile|weak|relaxed|acquire|release|acq_rel))?(?:\.(?:cta|gpu|sys))?"
SPACE = ORDER + r"(?:\.(param|const|global|shared|shared::cluster|local)(?:::cta)?)?"
CACHE = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::no_allocate|L[12]::evict_\w+|L2::(?:64|128|256)B))*"
READS = dict.fromkeys(("param", "const"), "memcpy(v,(void*){0},sizeof v);") | {
    "shared::cluster": "emulator_cluster_access(v,{0},sizeof v,0);"
}
WRITES = {"shared::cluster": "emulator_cluster_access(v,{0},sizeof v,1);"}

COMMON = {"add": "{0}+{1}", "sub": "{0}-{1}", "mul": "{0}*{1}", "div": "{0}/{1}", "neg": "-{0}"}
INTEGER_OPS = COMMON | {
    "rem": "{0}%{1}",
    "and": "{0}&{1}",
    "or": "{0}|{1}",
    "xor": "{0}^{1}",
    "not": "~{0}",
    "mad": "{0}*{1}+{2}",
    "min": "{0}<{1}?{0}:{1}",
    "max": "{0}>{1}?{0}:{1}",
    "abs": "{0}<0?-{0}:{0}",
}
FLOAT_OPS = COMMON | {
    "fma": "fma({0},{1},{2})",
    "min": "minimum({0},{1})",
    "max": "maximum({0},{1})",
    "abs": "fabs({0})",
    "rcp": "1/{0}",
    "sqrt": "sqrt({0})",
    "rsqrt": "1/sqrt({0})",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "tanh": "tanh({0})",
    "copysign": "copysign({1},{0})",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDINGS = {None: "", "rn": "", "rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
ATOMICS = {op: INTEGER_OPS[op] for op in ("add", "min", "max", "and", "or", "xor")} | {
    "exch": "{1}",
    "cas": "{0}=={1}?{2}:{0}",
    "inc": "{0}>={1}?0:{0}+1",
}
RESUME = "/*resume*/"  # between what a thread does before it waits and what it does after
RULES = []


def to_c(opcode, operands):
    """A handler's body. The operands are C already, `t` is the thread, and `next` is the following step."""
    for pattern, emit in RULES:
        if match := pattern.fullmatch(opcode):
            return emit(operands, *match.groups())
    raise NotImplementedError(f"unknown PTX instruction {opcode}")


def rule(pattern):
    return lambda emit: RULES.append((re.compile(pattern), emit))


def width(kind):
    return int(re.sub(r"\D", "", kind))


def get(kind, bits):
    if kind == "pred":
        return f"(({bits})&1)"
    return f"{kind}({bits})" if "f" in kind else f"(({kind.replace('b', 'u')})({bits}))"


def put(kind, register, value):
    return f"{register}=to_{kind}({value});" if "f" in kind else f"{register}={get(kind, value)};"


def flushed(ftz, kind, bits):
    return f"flush_{kind}({bits})" if ftz else bits


def vector(operand):
    return [part.strip() for part in operand.strip("{}").split(",")]


def address(operand, space):
    value = operand[1:-1]
    return f"(DEVICE|(u32)({value}))" if space == "shared" else f"({value})"


def wait(state, mask=0, offer=0):
    """Returns to the scheduler, which goes on from here later."""
    return f"t->mask={mask};t->offer={offer};return suspend(t,{state},SITE,next);{RESUME}"


def poll(condition):
    """The start of a handler, to which the thread comes back until the condition holds."""
    return f"if(!{condition})return suspend(t,POLLING,SITE,s);"


def matrix_instruction(operation, operands, results):
    give = "".join(f"t->words[{i}]={operand};" for i, operand in enumerate(operands))
    take = "".join(f"{result}=t->words[{i}];" for i, result in enumerate(results))
    return f"{give}t->operation={operation};{wait('AT_MATRIX')}{take}"


@rule(r"bra(?:\.uni)?")
def _branch(a):
    return f"return (const u64*){a[0]};"


@rule("jump_unless")
def _guard(a):
    """The translator's own, as is the next."""
    return f"if(!({a[0]}&1))return (const u64*){a[1]};"


@rule("count_jump_back")
def _count_jump_back(a):
    return "if(emulator_counting)emulator_jump_back(SITE);"


@rule(r"ret|exit")
def _exit(a):
    return "return suspend(t,DONE,SITE,0);"


@rule(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?")
def _barrier(a, action):
    if len(a) == 1:
        return f'if({a[0]})emulator_fault("a named barrier needs a count here");' + wait("AT_BARRIER")
    waits = action == "sync"
    arrive = wait("AT_SHUFFLE", "~0u") + f"emulator_barrier_arrive({a[0]},{a[1]},t->mask,{int(waits)});"
    return arrive + (RESUME + poll(f"emulator_barrier_wait({a[0]})")) * waits


@rule(r"bar\.warp\.sync")
def _warp_barrier(a):
    return wait("AT_WARP_BARRIER", a[0])


@rule(r"activemask\.b32")
def _active_mask(a):
    return wait("AT_SHUFFLE") + f"{a[0]}=t->mask;"


@rule(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(a, mode):
    value, _, flag = a[0].partition("|")
    take = f"u64 p;{value}=shuffle(t,'{mode[0]}',{a[2]},{a[3]},&p);"
    return wait("AT_SHUFFLE", a[4], a[1]) + take + (f"{flag}=p;" if flag else "")


@rule(r"vote\.sync\.(all\.pred|any\.pred|uni\.pred|ballot\.b32)")
def _vote(a, mode):
    test = {"all": "v==t->mask", "any": "v!=0", "uni": "!v||v==t->mask", "ballot": "v"}[mode.split(".")[0]]
    offer = a[1].replace("!", "~")
    return wait("AT_SHUFFLE", a[2], offer) + f"u32 v=ballot(t);{a[0]}={test};"


@rule(
    r"mma\.sync\.aligned\.(?:m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32|m16n8k32\.row\.col\.s32\.s8\.s8\.s32)"
)
def _multiply_matrices(a, floats):
    operands = [word for operand in a[1:] for word in vector(operand)]
    return matrix_instruction(f"MMA_{(floats or 's8').upper()}", operands, vector(a[0]))


@rule(r"ldmatrix\.sync\.aligned(?:\.m8n8\.x[124]|\.x[124]\.m8n8)(\.trans)?\.shared(?:::cta)?\.b16")
def _load_matrices(a, transposed):
    results = vector(a[0])
    operation = "LDMATRIX_TRANS" if transposed else "LDMATRIX"
    return matrix_instruction(operation, [a[1][1:-1], len(results)], results)


@rule(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(?:\.L2::(?:64|128|256)B)?(\.ignore_src)?")
def _copy_async(a, last_is_predicate):
    source_size = f"{a[3]}&1?0:{a[2]}" if last_is_predicate else a[-1]
    return f"emulator_copy_async({a[0][1:-1]},{a[1][1:-1]},{a[2]},{source_size},SITE);"


@rule(r"cp\.async\.commit_group")
def _commit_group(a):
    return "emulator_commit_group();"


@rule(r"cp\.async\.wait_group")
def _wait_group(a):
    return f"emulator_wait_group({a[0]});"


@rule(r"cp\.async\.wait_all")
def _wait_all(a):
    return "emulator_commit_group();emulator_wait_group(0);"


@rule(r"membar\.(?:cta|gl|sys)|fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)|griddepcontrol\.launch_dependents")
def _no_effect(a):
    return ""


@rule(r"prefetch\.global\.L[12]")
def _prefetch(a):
    return f"emulator_prefetch({a[0][1:-1]},1,1);"


@rule(rf"(atom|red)(?!.*::cluster){SPACE}{ORDER}\.({'|'.join(ATOMICS)})\.([usb](?:32|64))")
def _atomic(a, form, space, op, kind):
    """Integers only: a float sum would depend on the order."""
    result, place, *values = a if form == "atom" else ["_", *a]
    element = kind.replace("b", "u")
    new = ATOMICS[op].format("old", *(get(kind, value) for value in values))
    update = f"{element}*p=emulator_atomic({address(place, space)},sizeof*p,SITE),old=*p;*p={new};"
    return update + (f"{result}=old;" if result != "_" else "")


@rule(r"cvta(\.to)?\.(global|shared|local|const|param)\.u64")
def _convert_address(a, to, space):
    return f"{a[0]}=(u32){a[1]};" if to and space == "shared" else f"{a[0]}={address(a[1], space)};"


@rule(rf"ldu?{SPACE}({CACHE})(?:\.v[24])?\.({ANY})")
def _load(a, space, cache, kind):
    targets, element = vector(a[0]), kind if kind[0] == "s" else f"u{width(kind)}"
    read = READS.get(space, "emulator_read(v,{0},sizeof v,SITE);")
    if ".nc" in cache:
        read = "if(emulator_dependent)emulator_check_read_only({0});" + read
    unpack = "".join(f"{target}=v[{i}];" for i, target in enumerate(targets) if target != "_")
    return f"{element} v[{len(targets)}];" + read.format(address(a[1], space)) + unpack


@rule(rf"st{SPACE}{CACHE}(?:\.v[24])?\.({ANY})")
def _store(a, space, kind):
    values = ",".join(vector(a[1]))
    write = WRITES.get(space, "emulator_write(v,{0},sizeof v,SITE);")
    return f"u{width(kind)} v[]={{{values}}};" + write.format(address(a[0], space))


@rule(rf"mov\.({ANY})")
def _move(a, kind):
    if "{" not in a[0] + a[1]:
        return f"{a[0]}={a[1]};"
    parts = vector(a[0] if "{" in a[0] else a[1])
    n = width(kind) // len(parts)
    if "{" in a[0]:
        return "".join(f"{part}=(u{n})((u64){a[1]}>>{i * n});" for i, part in enumerate(parts) if part != "_")
    return a[0] + "=" + "|".join(f"(u64)(u{n}){part}<<{i * n}" for i, part in enumerate(parts)) + ";"


@rule(rf"selp\.{ANY}")
def _select(a):
    return f"{a[0]}={get('pred', a[3])}?{a[1]}:{a[2]};"


@rule(rf"setp\.(eq|ne|lt|le|gt|ge)(u?)(\.ftz)?\.({ANY})")
def _compare(a, relation, unordered, ftz, kind):
    x, y = (get(kind, flushed(ftz, kind, bits)) for bits in a[1:])
    if_nan = f"isunordered({x},{y})?{len(unordered)}:" if "f" in kind else ""
    return f"{a[0]}={if_nan}{x}{COMPARISONS[relation]}{y};"


@rule(rf"setp\.(nan|num)(?:\.ftz)?\.({FLOAT})")
def _test_nan(a, test, kind):
    return f"{a[0]}={'!' * (test == 'num')}isunordered({get(kind, a[1])},{get(kind, a[2])});"


@rule(rf"cvt(?:\.(rn|rni|rzi|rmi|rpi))?(\.ftz)?\.({INT}|{FLOAT})\.({INT}|{FLOAT})")
def _convert(a, rounding, ftz, to, source):
    value = f"{ROUNDINGS[rounding]}({get(source, flushed(ftz and source == 'f32', source, a[1]))})"
    if "f" in source and "f" not in to:
        value = f"to_integer({value},{width(to)},{int(to[0] == 's')},{int(source == 'f64')})"
    return put(to, a[0], value) + (f"{a[0]}=flush_f32({a[0]});" if ftz and to == "f32" else "")


@rule(r"cvt\.rn\.(b?f16)x2\.f32")
def _convert_pair(a, kind):
    return f"{a[0]}=(u32)to_{kind}(f32({a[1]}))<<16|to_{kind}(f32({a[2]}));"


@rule(r"cvt\.sat\.f32\.f32")
def _clamp(a):
    return put("f32", a[0], f"saturate(f32({a[1]}),0,1)")


@rule(rf"sh([lr])\.({INT}|{BITS})")
def _shift(a, side, kind):
    shift, value = "<<" if side == "l" else ">>", get(kind, a[1])
    return put(kind, a[0], f"(__int128){value}{shift}((u32){a[2]}>64?64:(u32){a[2]})")


@rule(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(a, side, mode):
    both = f"((u32){a[1]}|(u64){a[2]}<<32)"
    count = f"({a[3]}&31)" if mode == "wrap" else f"((u32){a[3]}<32?(u32){a[3]}:32)"
    return put("b32", a[0], f"{both}<<{count}>>32" if side == "l" else f"{both}>>{count}")


@rule(r"bfe\.([us](?:32|64))")
def _extract_bits(a, kind):
    return put(kind, a[0], f"extract_bits({','.join(a[1:])},{width(kind)},{int(kind[0] == 's')})")


@rule(r"bfi\.(b32|b64)")
def _insert_bits(a, kind):
    return put(kind, a[0], f"insert_bits({','.join(a[1:])})")


@rule(r"lop3\.b32")
def _lookup(a):
    return f"{a[0]}=lookup3({','.join(a[1:])});"


@rule(r"popc\.(b32|b64)")
def _count_ones(a, kind):
    return f"{a[0]}=__builtin_popcountll({get(kind, a[1])});"


@rule(r"clz\.(b32|b64)")
def _count_leading_zeros(a, kind):
    value = get(kind, a[1])
    return f"{a[0]}={width(kind)}-({value}?64-__builtin_clzll({value}):0);"


@rule(r"dp4a\.s32\.s32")
def _dot_product(a):
    products = (f"(int)(signed char)({a[1]}>>{at})*(signed char)({a[2]}>>{at})" for at in range(0, 32, 8))
    return f"{a[0]}=(u32)({'+'.join(products)}+(u32){a[3]});"


@rule(r"prmt\.b32")
def _permute(a):
    return f"{a[0]}=permute({','.join(a[1:])});"


@rule(rf"(mul|mad)\.(wide|hi)\.({INT})")
def _long_product(a, op, part, kind):
    out = f"{kind[0]}{2 * width(kind)}" if part == "wide" else kind
    wide = "__int128" if width(kind) == 64 else f"{kind[0]}64"
    product = f"(({wide}){get(kind, a[1])}*{get(kind, a[2])}>>{width(kind) if part == 'hi' else 0})"
    return put(out, a[0], product + (f"+{get(out, a[3])}" if op == "mad" else ""))


@rule(rf"({'|'.join(INTEGER_OPS)})(?:\.lo)?\.({INT}|{BITS}|pred)")
def _integer(a, op, kind):
    if op in ("div", "rem"):
        a = [*a[:2], f"divisor({get(kind, a[2])})"]
    return put(kind, a[0], INTEGER_OPS[op].format(*(get(kind, x) for x in a[1:])))


@rule(r"fma\.rm\.f32")
def _fused_down(a):
    return put("f32", a[0], f"fma_down({','.join(get('f32', x) for x in a[1:])})")


@rule(rf"({'|'.join(FLOAT_OPS)})(?:\.rn|\.approx|\.full)?(\.ftz(?=\.f16|\.f32))?\.({FLOAT})(x2)?")
def _float(a, op, ftz, kind, packed):
    """Approximate instructions are computed exactly."""
    formula = "__builtin_fmaf({0},{1},{2})" if (op, kind) == ("fma", "f32") else FLOAT_OPS[op]

    def result(shift):
        value = formula.format(*(get(kind, flushed(ftz, kind, x + shift)) for x in a[1:]))
        return flushed(ftz, kind, f"to_{kind}({value})")

    return f"{a[0]}=(u32){result('>>16')}<<16|{result('')};" if packed else f"{a[0]}={result('')};"
