#include "rpc/grpc/reflection.h"

#include "base/memory.h"
#include "proto/grpc/reflection/v1/reflection.pb-c.h"
#include "rpc/file_outline.pb-c.h"

typedef Grpc__Reflection__V1__ServerReflectionRequest question;
typedef Grpc__Reflection__V1__ServerReflectionResponse answer;

#define QUESTION(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define ANSWER(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

#define REFLECTION_METHOD(version)                                                  \
  &(const method){                                                                  \
      .path = "/grpc.reflection." version ".ServerReflection/ServerReflectionInfo", \
      .kind = METHOD_DIALOGUE,                                                      \
      .request_type = &grpc__reflection__v1__server_reflection_request__descriptor, \
      .reply_type = &grpc__reflection__v1__server_reflection_response__descriptor,  \
  }

const method *const reflection_methods[] = {REFLECTION_METHOD("v1"), REFLECTION_METHOD("v1alpha"),
                                            NULL};

static const uint8_t DESCRIPTORS[] = {
#include "proto/descriptors.inc"
};

// A file, or a top-level definition in one.
typedef struct {
  char *name;
  byte_string descriptor;
} entry;

typedef ARRAY(entry) entry_list;

typedef struct {
  service base;
  Outline__FileSet *set;
  entry_list files, types, services;
} reflection;

static void add_definitions(entry_list *list, const Outline__File *file, byte_string descriptor,
                            Outline__Definition *const *definitions, size_t count) {
  for (size_t i = 0; i < count; i++) {
    byte_string package = file->package, name = definitions[i]->name;
    char *full_name =
        format_string("%.*s.%.*s", (int)package.len, package.data, (int)name.len, name.data);
    ARRAY_PUSH(list, (entry){full_name, descriptor});
  }
}

static void add_file(reflection *self, byte_string descriptor) {
  Outline__File *file = outline__file__unpack(NULL, descriptor.len, descriptor.data);
  ARRAY_PUSH(&self->files, (entry){duplicate(file->name.data, file->name.len), descriptor});
  add_definitions(&self->types, file, descriptor, file->messages, file->n_messages);
  add_definitions(&self->types, file, descriptor, file->enums, file->n_enums);
  add_definitions(&self->services, file, descriptor, file->services, file->n_services);
  message_free(&file->base);
}

// The entry that has this name, or under which the name lies, as a method does under its service.
static entry *find(const entry_list *list, byte_string name) {
  for (size_t i = 0; i < list->count; i++) {
    size_t length = strlen(list->items[i].name);
    bool fits = name.len == length || (name.len > length && name.data[length] == '.');
    if (fits && memcmp(name.data, list->items[i].name, length) == 0) return &list->items[i];
  }
  return NULL;
}

static void send_error(call *incoming, answer reply, status_code code, const char *reason) {
  Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
  error.error_code = (int32_t)code;
  error.error_message = byte_string_of(reason);
  reply.message_response_case = ANSWER(ERROR_RESPONSE);
  reply.error_response = &error;
  call_answer(incoming, &reply.base);
}

// Clients ask for a file's imports by name.
static void send_file(call *incoming, answer reply, entry *found) {
  if (!found) {
    send_error(incoming, reply, STATUS_NOT_FOUND, "no such file, symbol or extension");
    return;
  }
  Grpc__Reflection__V1__FileDescriptorResponse files =
      GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
  files.n_file_descriptor_proto = 1;
  files.file_descriptor_proto = &found->descriptor;
  reply.message_response_case = ANSWER(FILE_DESCRIPTOR_RESPONSE);
  reply.file_descriptor_response = &files;
  call_answer(incoming, &reply.base);
}

static void send_no_extensions(call *incoming, answer reply, byte_string type) {
  Grpc__Reflection__V1__ExtensionNumberResponse none =
      GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
  none.base_type_name = type;
  reply.message_response_case = ANSWER(ALL_EXTENSION_NUMBERS_RESPONSE);
  reply.all_extension_numbers_response = &none;
  call_answer(incoming, &reply.base);
}

static void send_services(call *incoming, answer reply, const entry_list *services) {
  Grpc__Reflection__V1__ServiceResponse items[services->count], *pointers[services->count];
  for (size_t i = 0; i < services->count; i++) {
    grpc__reflection__v1__service_response__init(&items[i]);
    items[i].name = byte_string_of(services->items[i].name);
    pointers[i] = &items[i];
  }
  Grpc__Reflection__V1__ListServiceResponse list =
      GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
  list.n_service = services->count;
  list.service = pointers;
  reply.message_response_case = ANSWER(LIST_SERVICES_RESPONSE);
  reply.list_services_response = &list;
  call_answer(incoming, &reply.base);
}

static status start(service *base, call *incoming) {
  reflection *self = (reflection *)base;
  question *asked = (question *)call_request(incoming);
  answer reply = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
  reply.valid_host = asked->host;
  reply.original_request = asked;
  switch (asked->message_request_case) {
    case QUESTION(FILE_BY_FILENAME):
      send_file(incoming, reply, find(&self->files, asked->file_by_filename));
      break;
    case QUESTION(FILE_CONTAINING_SYMBOL): {
      entry *type = find(&self->types, asked->file_containing_symbol);
      send_file(incoming, reply,
                type ? type : find(&self->services, asked->file_containing_symbol));
      break;
    }
    case QUESTION(FILE_CONTAINING_EXTENSION):
      send_file(incoming, reply, NULL);
      break;
    case QUESTION(ALL_EXTENSION_NUMBERS_OF_TYPE):
      send_no_extensions(incoming, reply, asked->all_extension_numbers_of_type);
      break;
    case QUESTION(LIST_SERVICES):
      send_services(incoming, reply, &self->services);
      break;
    default:
      send_error(incoming, reply, STATUS_INVALID_ARGUMENT, "the request asks nothing");
  }
  return ok();
}

service *reflection_create(loop *owner) {
  reflection *self = NEW(reflection);
  self->base = (service){.loop = owner, .start = start};
  self->set = outline__file_set__unpack(NULL, sizeof DESCRIPTORS, DESCRIPTORS);
  for (size_t i = 0; i < self->set->n_files; i++) add_file(self, self->set->files[i]);
  return &self->base;
}

static void free_entries(entry_list *list) {
  for (size_t i = 0; i < list->count; i++) free(list->items[i].name);
  free(list->items);
}

void reflection_destroy(service *base) {
  reflection *self = (reflection *)base;
  free_entries(&self->files);
  free_entries(&self->types);
  free_entries(&self->services);
  message_free(&self->set->base);
  free(self);
}
