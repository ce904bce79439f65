#include "base/secret_file.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <utf8proc.h>

#include "base/clock.h"
#include "base/memory.h"

enum { SIZE_LIMIT_BYTES = 16 << 20 };

// The file is polled at most every LOOK_SECONDS. It is read only once it has been unchanged for
// STILL_SECONDS, as an editor empties a file before writing it.
static const double LOOK_SECONDS = 0.25, STILL_SECONDS = 0.25;

// ---- Text

// The ASCII character that this one stands for, or 0 to leave it out, or -1 to keep it.
static int plain_form(int32_t character) {
  if (character == '\r' || character == 0x2028 || character == 0x2029) return '\n';
  if (character == 0x2018 || character == 0x2019) return '\'';
  if (character >= 0x201c && character <= 0x201e) return '"';
  if (character == '\t' || utf8proc_category(character) == UTF8PROC_CATEGORY_ZS) return ' ';
  if (utf8proc_category(character) == UTF8PROC_CATEGORY_CF) return 0;
  return character < 0x80 ? character : -1;
}

static char *end_line(const char *start, char *end) {
  while (end > start && end[-1] == ' ') end--;
  *end = '\n';
  return end + 1;
}

static char *tidy(const char *text) {
  char *lines = NEW_ARRAY(char, strlen(text) + 2), *line = lines, *end = lines;
  for (utf8proc_ssize_t size_bytes; *text; text += size_bytes) {
    int32_t character;
    size_bytes = utf8proc_iterate((const uint8_t *)text, -1, &character);
    int plain = size_bytes > 0 ? plain_form(character) : -1;
    if (size_bytes < 0) size_bytes = 1;
    if (text[0] == '\r' && text[1] == '\n') continue;
    if (plain < 0) {
      end = mempcpy(end, text, size_bytes);
    } else if (plain == '\n') {
      line = end = end_line(line, end);
    } else if (plain && (plain != ' ' || end > line)) {
      *end++ = (char)plain;
    }
  }
  if (end > line) end = end_line(line, end);
  *end = '\0';
  return lines;
}

static bool is_quote(char character) {
  return character == '"' || character == '\'' || character == '`';
}

static char *unquote(char *text) {
  size_t length = strlen(text);
  if (length < 3 || !is_quote(text[0]) || text[length - 1] != text[0]) return text;
  text[length - 1] = '\0';
  return text + 1;
}

static status check_word(const char *word) {
  for (const char *at = word; *at; at++) {
    if (!isgraph((unsigned char)*at)) {
      return failure(STATUS_INVALID_ARGUMENT, "a character is not printable ASCII");
    }
  }
  if (!is_quote(word[0])) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "a quote is not closed at the end of its word");
}

static bool is_comment(const char *line) {
  return !*line || *line == '#';
}

status secret_split_line(char *line, const char *form, int count, char **words) {
  words[0] = NULL;
  if (is_comment(line)) return ok();
  char *rest = line;
  for (int i = 0; i < count; i++) {
    char *word = strtok_r(NULL, " ", &rest);
    if (!word) return failure(STATUS_INVALID_ARGUMENT, "expected %s", form);
    words[i] = unquote(word);
    TRY(check_word(words[i]));
  }
  if (is_comment(rest + strspn(rest, " "))) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "expected %s, and nothing after it", form);
}

// NAME=value, as in an .env file. A base64 key that ends in "=" does not match.
static bool is_assignment(const char *word) {
  size_t length = strspn(word, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_");
  return length && word[length] == '=' && word[length + strspn(word + length, "=")];
}

// Called for each line. Sets `*found` from the first that is not empty or a comment.
typedef status line_reader(char *line, char **found);

static status find_value(char *line, char **found) {
  char *word;
  TRY(secret_split_line(line, "one key", 1, &word));
  if (!word) return ok();
  if (*found) return failure(STATUS_INVALID_ARGUMENT, "expected one key, and this is a second");
  if (is_assignment(word)) {
    return failure(STATUS_INVALID_ARGUMENT, "expected the key alone, with no NAME= before it");
  }
  *found = word;
  return ok();
}

static status find_phrase(char *line, char **found) {
  if (!*found && !is_comment(line)) *found = unquote(line);
  return ok();
}

static status parse(line_reader *read_line, const char *source, const char *text, char **out) {
  char *lines = tidy(text), *rest = lines, *found = NULL;
  status result = ok();
  for (int number = 1; rest && result.code == STATUS_OK; number++) {
    result = with_context(read_line(strsep(&rest, "\n"), &found), "%s: line %d", source, number);
  }
  if (result.code == STATUS_OK && found) *out = duplicate(found, strlen(found));
  bool is_empty = result.code == STATUS_OK && !found;
  free(lines);
  return is_empty ? failure(STATUS_NOT_FOUND, "%s is empty, or has only # comments", source)
                  : result;
}

status secret_parse_value(const char *source, const char *text, char **out) {
  return parse(find_value, source, text, out);
}

status secret_parse_phrase(const char *source, const char *text, char **out) {
  return parse(find_phrase, source, text, out);
}

// ---- Files

// Not mapped, as an editor may shorten the file in the meantime.
static status read_text(secret_file *self) {
  if (stat(self->path, &self->read_as) != 0) {
    return failure_from_errno("cannot read %s", self->path);
  }
  if (!S_ISREG(self->read_as.st_mode) || self->read_as.st_size > SIZE_LIMIT_BYTES) {
    return failure(STATUS_INVALID_ARGUMENT, "%s is not a file of at most 16 MiB", self->path);
  }
  FILE *file = fopen(self->path, "re");
  if (!file) return failure_from_errno("cannot read %s", self->path);
  char *text = NEW_ARRAY(char, self->read_as.st_size + 1);
  size_t size_bytes = fread(text, 1, self->read_as.st_size, file);
  fclose(file);
  int line = 1;
  for (const char *at = text; *at; at++) line += *at == '\n';
  if (strlen(text) == size_bytes) self->text = tidy(text);
  free(text);
  if (self->text) return ok();
  return failure(STATUS_INVALID_ARGUMENT, "%s: line %d: this is not UTF-8 text; save it as that",
                 self->path, line);
}

status secret_file_read(secret_file *self) {
  if (!self->path) return ok();
  self->looked_at = clock_seconds();
  free(self->text);
  self->text = NULL;
  self->result = read_text(self);
  if (!self->text) self->text = NEW(char);
  return self->result;
}

void secret_file_deinit(secret_file *self) {
  free(self->text);
}

static status read_and_parse(line_reader *read_line, const char *path, char **out) {
  secret_file file = {.path = path};
  status result = secret_file_read(&file);
  if (result.code == STATUS_OK) result = parse(read_line, path, file.text, out);
  secret_file_deinit(&file);
  return result;
}

status secret_read_value(const char *path, char **out) {
  return read_and_parse(find_value, path, out);
}

status secret_read_phrase(const char *path, char **out) {
  return read_and_parse(find_phrase, path, out);
}

static double seconds_between(struct timespec first, struct timespec second) {
  return fabs(difftime(second.tv_sec, first.tv_sec) + 1e-9 * (second.tv_nsec - first.tv_nsec));
}

bool secret_file_refresh(secret_file *self) {
  if (!self->path || clock_seconds() < self->looked_at + LOOK_SECONDS) return false;
  self->looked_at = clock_seconds();
  struct stat found = {0};
  stat(self->path, &found);
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  bool same = found.st_ino == self->read_as.st_ino && found.st_size == self->read_as.st_size &&
              seconds_between(found.st_ctim, self->read_as.st_ctim) == 0;
  // A read that found no free descriptor, say, is tried again.
  bool retries =
      self->result.code == STATUS_RESOURCE_EXHAUSTED || self->result.code == STATUS_UNAVAILABLE;
  if ((same && !retries) || seconds_between(found.st_ctim, now) < STILL_SECONDS) return false;
  self->read_as = found;
  return secret_file_read(self).code == STATUS_OK || !same;
}
