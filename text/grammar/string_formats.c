#include "text/grammar/string_formats.h"

// RFC 3339, without year 0 or leap seconds, which many readers refuse.
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d+)?(Z|[+-]" CLOCK ")"
#define HOURS "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define DURATION "P((\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" HOURS ")?|" HOURS "|\\d+W)"

// RFC 3986.
#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define H16 HEX "{1,4}"
#define GROUPS(count) "(" H16 ":){" count "}"
#define LS32 "(" H16 ":" H16 "|" IPV4 ")"
#define GAP(most) "(" GROUPS("0," most) H16 ")?::"
// clang-format off
#define IPV6                                                                               \
  "((" GROUPS("6") "|::" GROUPS("5") "|" GAP("0") GROUPS("4") "|" GAP("1") GROUPS("3") "|" \
  GAP("2") GROUPS("2") "|" GAP("3") GROUPS("1") "|" GAP("4") ")" LS32 "|" GAP("5") H16 "|" \
  GAP("6") ")"
#define URI_TEXT(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX "{2})"
#define AUTHORITY "//(" URI_TEXT(":") "*@)?(\\[" IPV6 "\\]|" URI_TEXT("") "*)(:\\d*)?"
#define SEGMENTS "(/" URI_TEXT(":@/") "*)?"
#define AFTER_SCHEME(first_segment)                                                          \
  "(" AUTHORITY SEGMENTS "|/(" URI_TEXT(":@") "+" SEGMENTS ")?|" first_segment "+" SEGMENTS \
  ")?(\\?" URI_TEXT(":@/?") "*)?(#" URI_TEXT(":@/?") "*)?"
#define URI "[a-zA-Z][a-zA-Z0-9+.-]*:" AFTER_SCHEME(URI_TEXT(":@"))
// clang-format on

#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define POINTER "(/([^~/]|~[01])*)*"
#define UUID(version, variant) \
  HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define UUID_VERSION(digit) {"uuid" digit, UUID(digit, "[89abAB]")}
#define BASE64(set) "(" set "{4})*(" set "{2}==|" set "{3}=)?"
#define ANY "[^]*"

static const struct {
  const char *name, *pattern;
} formats[] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", DURATION},
    {"email", ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+"},
    // Without labels such as "xn--", whose Punycode no pattern can check.
    {"hostname", "(?=.{1,253}$)(?!(.*\\.)?[^.]{2}--)" LABEL "(\\." LABEL ")*"},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"uri", URI},
    {"uri-reference", URI "|" AFTER_SCHEME(URI_TEXT("@"))},
    {"json-pointer", POINTER},
    {"relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")"},
    {"uuid", UUID(HEX, HEX)},
    // Those of pydantic and OpenAPI.
    UUID_VERSION("1"),
    UUID_VERSION("3"),
    UUID_VERSION("4"),
    UUID_VERSION("5"),
    UUID_VERSION("6"),
    UUID_VERSION("7"),
    UUID_VERSION("8"),
    {"url", URI},
    {"ipvanyaddress", IPV4 "|" IPV6},
    {"byte", BASE64("[a-zA-Z0-9+/]")},
    {"base64", BASE64("[a-zA-Z0-9+/]")},
    {"base64url", BASE64("[\\w-]") "|([\\w-]{4})*[\\w-]{2,3}"},
    {"binary", ANY},
    {"password", ANY},
    {"path", ANY},
    {"file-path", ANY},
    {"directory-path", ANY},
};

const char *string_format_pattern(span name) {
  for (size_t i = 0; i < COUNT_OF(formats); i++) {
    if (spans_equal(name, span_of_text(formats[i].name))) return formats[i].pattern;
  }
  return NULL;
}
