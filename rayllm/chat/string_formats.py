"""Patterns for JSON Schema's string formats, since llguidance applies its own only within JSON's quotes.

Every match is valid under its format. Rare spellings, such as a leap second, are left out.
"""

LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = rf"([1-9]\d{{3}}-({MONTH_AND_DAY})|({LEAP_YEAR})-02-29)"
CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{CLOCK})"
HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
DAYS = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"
LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,47}[a-zA-Z0-9])?"
HOST = rf"{LABEL}(\.{LABEL}){{0,4}}"
MAILBOX = r"[\w%+'-]+"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
HEX = "[0-9a-fA-F]"
GROUP = f"{HEX}{{1,4}}"
URI_TEXT = rf"([\w.~!$&'()*+,;=:@-]|%{HEX}{HEX})"


def groups(most: int) -> str:
    return f"({GROUP}(:{GROUP}){{0,{most - 1}}})?" if most else ""


FORMAT_PATTERNS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P(\d+W|{DAYS}({HOURS})?|{HOURS})",
    "email": rf"{MAILBOX}(\.{MAILBOX})*@{HOST}",
    "hostname": HOST,
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": "|".join([f"{GROUP}(:{GROUP}){{7}}", *(f"{groups(left)}::{groups(7 - left)}" for left in range(8))]),
    "uri": (
        rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//(([\w.~:-]+@)?[\w.~-]+(:\d{{1,5}})?)?|{URI_TEXT}+)(/{URI_TEXT}*)*"
        rf"(\?({URI_TEXT}|[/?])*)?(#({URI_TEXT}|[/?])*)?"
    ),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
}
