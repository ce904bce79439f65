#include "worker/ranks/admission.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/random.h"

enum { NOTE_LIMIT_BYTES = 1024 };

typedef struct {
  uint64_t bits[2];
} nonce;

typedef struct {
  uint8_t bytes[32];
} proof;

typedef struct {
  proof proof;
  nonce challenge;
  uint64_t build;
  digest checkpoint;
  uint8_t on_gpu;
} hello;

typedef struct {
  proof proof;
  assignment given;
} welcome;

digest checkpoint_stamp(const checkpoint *source) {
  uint64_t hash = 0;
  for (size_t i = 0; i < source->files.count; i++) {
    struct stat file = {0};
    stat(source->files.items[i].path, &file);
    uint64_t facts[] = {file.st_dev, file.st_ino, file.st_size, file.st_mtim.tv_sec,
                        file.st_mtim.tv_nsec};
    hash = XXH3_64bits_withSeed(facts, sizeof facts, hash);
  }
  return (digest){{hash}};
}

// 0 between a process and its child, which run the same executable.
static status hash_build(const credentials *own, uint64_t *out) {
  *out = 0;
  if (!*own->token) return ok();
  mapped_file program;
  TRY(file_map("/proc/self/exe", &program));
  *out = XXH3_64bits(program.bytes, program.size_bytes);
  file_unmap(&program);
  return ok();
}

// The kind of note is signed too, so that one side's proof is of no use as the other's.
static proof prove(const credentials *own, note_kind kind, nonce first, nonce second) {
  uint64_t text[] = {kind, first.bits[0], first.bits[1], second.bits[0], second.bits[1]};
  proof made;
  HMAC(EVP_sha256(), own->token, (int)strlen(own->token), (const uint8_t *)text, sizeof text,
       made.bytes, NULL);
  return made;
}

static status check_proof(proof given, proof expected) {
  if (CRYPTO_memcmp(&given, &expected, sizeof given) == 0) return ok();
  return failure(STATUS_UNAUTHENTICATED, "has another token");
}

static status expect(rank_link *link, note_kind kind, void *body, size_t size_bytes) {
  note *received;
  bool reported;
  status result = link_receive(link, NOTE_LIMIT_BYTES, &received, &reported);
  // Anyone may have connected, and their words must not reach the log.
  if (reported && kind == NOTE_HELLO) return FOREIGN_NOTE;
  TRY(result);
  bool fits = received->kind == kind && received->size_bytes == size_bytes;
  if (fits) memcpy(body, received->body, size_bytes);
  free(received);
  return fits ? ok() : failure(STATUS_FAILED_PRECONDITION, "is another build of Sheaf");
}

static status examine(rank_link *link, const credentials *own, nonce challenge, hello *heard) {
  uint64_t build;
  TRY(hash_build(own, &build));
  TRY(expect(link, NOTE_HELLO, heard, sizeof *heard));
  TRY(check_proof(heard->proof, prove(own, NOTE_HELLO, challenge, heard->challenge)));
  if (heard->build != build) {
    return failure(STATUS_FAILED_PRECONDITION, "is another build of Sheaf");
  }
  if (memcmp(&heard->checkpoint, &own->checkpoint, sizeof own->checkpoint) != 0) {
    return failure(STATUS_FAILED_PRECONDITION, "has another checkpoint");
  }
  if (heard->on_gpu == own->on_gpu) return ok();
  return failure(STATUS_FAILED_PRECONDITION, "has another kind of device");
}

status admit(rank_link *link, const credentials *own, const assignment *given) {
  nonce challenge = {{secret_bits(), secret_bits()}};
  TRY(link_send(link, NOTE_GREETING, PIECE(challenge), NO_PIECE));
  hello heard = {0};
  status verdict = examine(link, own, challenge, &heard);
  if (verdict.code != STATUS_OK) {
    status refusal = {verdict.code, ""};
    snprintf(refusal.message, sizeof refusal.message, "refuses this rank, which %.200s",
             verdict.message);
    link_offer(link, NOTE_FAULT, PIECE(refusal));
    return verdict;
  }
  welcome reply = {prove(own, NOTE_WELCOME, challenge, heard.challenge), *given};
  return link_send(link, NOTE_WELCOME, PIECE(reply), NO_PIECE);
}

status ask_to_join(rank_link *link, const credentials *own, assignment *out) {
  hello said = {
      .challenge = {{secret_bits(), secret_bits()}},
      .checkpoint = own->checkpoint,
      .on_gpu = own->on_gpu,
  };
  TRY(hash_build(own, &said.build));
  nonce challenge = {0};
  TRY(expect(link, NOTE_GREETING, &challenge, sizeof challenge));
  said.proof = prove(own, NOTE_HELLO, challenge, said.challenge);
  TRY(link_send(link, NOTE_HELLO, PIECE(said), NO_PIECE));
  welcome reply = {0};
  TRY(expect(link, NOTE_WELCOME, &reply, sizeof reply));
  *out = reply.given;
  return check_proof(reply.proof, prove(own, NOTE_WELCOME, challenge, said.challenge));
}
