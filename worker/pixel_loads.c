#include "worker/pixel_loads.h"

#include <pthread.h>

typedef struct load {
  pixel_loads *all;
  pixel_request request;
  status result;
  uint8_t *pixels;
  SLIST_ENTRY(load) link;
} load;

struct pixel_loads {
  image_loader *loader;
  void (*on_end)(void *context);
  void *context;
  pthread_mutex_t lock;
  SLIST_HEAD(, load) ended;
};

pixel_loads *pixel_loads_create(const image_processor *processor, void (*on_end)(void *context),
                                void *context) {
  pixel_loads *self = NEW(pixel_loads);
  *self = (pixel_loads){image_loader_create(processor), on_end, .context = context};
  pthread_mutex_init(&self->lock, NULL);
  return self;
}

void pixel_loads_destroy(pixel_loads *self) {
  if (!self) return;
  image_loader_destroy(self->loader);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

static void on_loaded(void *context, const status *result, uint8_t *pixels) {
  load *own = context;
  pixel_loads *self = own->all;
  own->result = *result;
  own->pixels = pixels;
  pthread_mutex_lock(&self->lock);
  SLIST_INSERT_HEAD(&self->ended, own, link);
  pthread_mutex_unlock(&self->lock);
  self->on_end(self->context);
}

void pixel_loads_start(pixel_loads *self, scheduler *asker) {
  const pixel_request *requests;
  int count = scheduler_take_pixel_requests(asker, &requests);
  for (int i = 0; i < count; i++) {
    load *own = NEW(load);
    *own = (load){self, .request = requests[i]};
    job *owner = requests[i].owner;
    owner->loading_images++;
    image_loader_load(self->loader, owner->call, requests[i].index, on_loaded, own);
  }
}

job *pixel_loads_take(pixel_loads *self, scheduler *asker, status *result) {
  pthread_mutex_lock(&self->lock);
  load *own = SLIST_FIRST(&self->ended);
  if (own) SLIST_REMOVE_HEAD(&self->ended, link);
  pthread_mutex_unlock(&self->lock);
  if (!own) return NULL;
  job *owner = own->request.owner;
  owner->loading_images--;
  scheduler_give_pixels(asker, &own->request.key, own->pixels);
  *result = own->result;
  free(own);
  return owner;
}
