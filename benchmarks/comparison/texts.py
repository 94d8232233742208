"""The chats that the servers answer, one for each round. They were written for this benchmark by a model."""

from typing import Any

_LETTER = """Dear Ms. Okafor,

Thank you for your letter of the fourth of March about the damp in the cellar. Our surveyor visited on \
Tuesday and found that the gutter above the kitchen has come away from the wall, so that rain runs down \
the bricks and collects beside the steps. We will replace the gutter next week and clear the drain at the \
same time. The cellar should dry out by itself within a month. If it does not, please write to us again, \
and we will send the surveyor back at no charge.

Yours sincerely,
Daniel Brandt"""

_FUNCTION = '''def merge_ranges(items):
    """Joins the ranges that overlap or touch."""
    result = []
    for start, end in sorted(items):
        if start > end:
            raise ValueError(f"the range {start} to {end} is reversed")
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        else:
            result.append((start, end))
    return result'''

_STORY = """The ferry left the island at six, before the bakery had opened, and Marta stood at the rail \
with a flask of tea. She had lived there for eleven years and had never seen the harbour from the water at \
that hour. The lamps along the quay went out one after another. A dog ran to the end of the pier and \
barked until the boat had passed the lighthouse. Marta thought of the key that she had left under the blue \
pot, and wondered how long it would be before anybody looked for it there."""

_SETTINGS = """[server]
host = "inventory.example.org"
port = 8080
workers = 4
request_timeout_seconds = 30

[database]
name = "warehouse"
user = "stock_reader"
pool_size = 12
retry_failed_queries = true

[logging]
level = "warning"
file = "/var/log/inventory/server.log"
keep_days = 14"""

_NOTICE = """The library will be closed on Monday while the heating is repaired. Books that are due on \
that day may be returned on Tuesday without a fine, or left in the box beside the main door. The \
children's reading hour moves to the town hall, and starts at ten as usual. Members who have reserved a \
study room will recieve a message with a new time. We are sorry for the trouble, and thank you for your \
patiense while the work is done."""

EDITS = [
    f"{task} Change nothing else, and write out the whole text.\n\n{text}"
    for task, text in (
        ("In this letter, replace Tuesday with Friday.", _LETTER),
        ("In this function, rename the variable result to merged.", _FUNCTION),
        ("In this story, change the name Marta to Ingrid.", _STORY),
        ("In this file, set the port to 9090.", _SETTINGS),
        ("Correct the spelling in this notice.", _NOTICE),
    )
]

QUESTIONS = [
    "Write a long story about a clockmaker who moves to a town where nobody is ever in a hurry.",
    "Explain in detail why the sea has two tides a day.",
    "Write an essay on whether cities should close their centres to cars.",
    "Describe at length how bread is made, from the field to the table.",
    "Write a long letter to a friend about a walk in the mountains that went wrong.",
]

PEOPLE = [
    f"Invent {who}. Give the name, age, city, occupation, email address, three hobbies and a motto as JSON."
    for who in ("a retired sailor", "a young chemist", "a village baker", "a jazz drummer", "a bus driver")
]

_STRING = {"type": "string"}
_FIELDS: dict[str, Any] = {
    "full_name": _STRING,
    "age_in_years": {"type": "integer"},
    "home_city": _STRING,
    "occupation": _STRING,
    "email_address": _STRING,
    "is_married": {"type": "boolean"},
    "hobbies": {"type": "array", "items": _STRING, "minItems": 3, "maxItems": 3},
    "motto": _STRING,
}
PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
