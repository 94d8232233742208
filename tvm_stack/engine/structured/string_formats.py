"""Patterns for the formats of strings. Any format that is not named here is an annotation."""

BUILT_IN = ("duration", "email", "hostname", "ipv6", "uri")  # llguidance has these

_BASE64 = "(?:{0}{{4}})*(?:{0}{{2}}==|{0}{{3}}=)?"
_UUID = "{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}"
_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# llguidance's own allow a leap day in any year and a leap second in any minute, which parsers refuse.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"

PATTERNS = {
    name: f"^{pattern}$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
        **dict.fromkeys(("byte", "base64"), _BASE64.format("[A-Za-z0-9+/]")),
        "uuid": _UUID.format(_HEX, _HEX, _HEX),
        **{f"uuid{version}": _UUID.format(_HEX, version, "[89abAB]") for version in "1345678"},
    }.items()
}
