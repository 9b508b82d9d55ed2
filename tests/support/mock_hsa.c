/* A stand-in for ROCr, libhsa-runtime64.so.1, under which the real HIP library runs without a GPU.

   It reports one CPU and one GPU. Memory is the host's, and all work is done by the time a call returns. Kernels are
   looked up in .symtab, as ROCr does, and each dispatch packet goes to `on_dispatch`. */
#include <elf.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <hsa/hsa_ven_amd_loader.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ANSWER(type, ...) return *(type *)value = (type){__VA_ARGS__}, HSA_STATUS_SUCCESS
#define OK HSA_STATUS_SUCCESS

void (*on_dispatch)(const char *name, const hsa_kernel_dispatch_packet_t *packet);

enum { CPU = 1, GPU };
enum { CPU_FINE = 1, CPU_ARGUMENTS, CPU_COARSE, GPU_FINE, GPU_COARSE, GPU_GROUP };

static int is_rdna(void) { return strlen(getenv("MOCK_CHIP")) == 7; }

/* The system and its agents. */

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
  if (attribute == HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY) ANSWER(uint64_t, 1000000000);
  return OK;
}

static hsa_status_t host_address(const void *device, const void **host) { return *host = device, OK; }

hsa_status_t hsa_system_get_major_extension_table(uint16_t extension, uint16_t major, size_t size, void *table) {
  ((hsa_ven_amd_loader_1_00_pfn_t *)table)->hsa_ven_amd_loader_query_host_address = host_address;
  return OK;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data) {
  visit((hsa_agent_t){CPU}, data);
  return visit((hsa_agent_t){GPU}, data);
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
  switch ((int)attribute) {
  case HSA_AGENT_INFO_NAME:
  case HSA_AMD_AGENT_INFO_PRODUCT_NAME: return strcpy(value, getenv("MOCK_CHIP")), OK;
  case HSA_AMD_AGENT_INFO_UUID: return strcpy(value, "GPU-0123456789abcdef"), OK;
  case HSA_AGENT_INFO_VERSION_MAJOR:
  case HSA_AGENT_INFO_VERSION_MINOR: ANSWER(uint16_t, 1);
  case HSA_AGENT_INFO_DEVICE: ANSWER(uint32_t, agent.handle == GPU ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
  case HSA_AGENT_INFO_PROFILE: ANSWER(uint32_t, HSA_PROFILE_BASE);
  case HSA_AGENT_INFO_ISA: ANSWER(uint64_t, 1);
  case HSA_AGENT_INFO_WAVEFRONT_SIZE: ANSWER(uint32_t, is_rdna() ? 32 : 64);
  case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE: ANSWER(uint32_t, 1024);
  case HSA_AGENT_INFO_WORKGROUP_MAX_DIM: return memcpy(value, (uint16_t[]){1024, 1024, 1024}, 6), OK;
  case HSA_AGENT_INFO_QUEUE_MAX_SIZE: ANSWER(uint32_t, 16384);
  case HSA_AGENT_INFO_CACHE_SIZE: return memcpy(value, (uint32_t[]){16384, 1 << 22, 0, 0}, 16), OK;
  case HSA_AGENT_INFO_EXTENSIONS: return memset(value, 0, 128), OK;
  case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
  case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT: ANSWER(uint32_t, 96);
  case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU: ANSWER(uint32_t, 4);
  case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: ANSWER(uint32_t, 32);
  case HSA_AMD_AGENT_INFO_CACHELINE_SIZE: ANSWER(uint32_t, 64);
  case HSA_AMD_AGENT_INFO_NEAREST_CPU: ANSWER(uint64_t, CPU);
  case HSA_AMD_AGENT_INFO_MEMORY_AVAIL: ANSWER(uint64_t, 1ul << 36);
  case HSA_AMD_AGENT_INFO_HDP_FLUSH: return memset(value, 0, sizeof(hsa_amd_hdp_flush_t)), OK;
  default: return OK;
  }
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t agent, hsa_status_t (*visit)(hsa_isa_t, void *), void *data) {
  return visit((hsa_isa_t){1}, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t isa, hsa_isa_info_t attribute, void *value) {
  char name[64];
  uint32_t length = sprintf(name, "amdgcn-amd-amdhsa--%s%s", getenv("MOCK_CHIP"), is_rdna() ? "" : ":sramecc+:xnack-");
  if (attribute == HSA_ISA_INFO_NAME_LENGTH) ANSWER(uint32_t, length);
  return memcpy(value, name, length), OK;
}

/* Memory. */

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent, hsa_status_t (*visit)(hsa_amd_memory_pool_t, void *),
                                                void *data) {
  for (int n = 0; n < 3; n++) visit((hsa_amd_memory_pool_t){(agent.handle == GPU ? GPU_FINE : CPU_FINE) + n}, data);
  return OK;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute, void *value) {
  int is_group = pool.handle == GPU_GROUP;
  switch (attribute) {
  case HSA_AMD_MEMORY_POOL_INFO_SEGMENT: ANSWER(uint32_t, is_group ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
  case HSA_AMD_MEMORY_POOL_INFO_SIZE: ANSWER(size_t, is_group ? 1 << 16 : 1ul << 36);
  case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
    if (pool.handle == CPU_COARSE || pool.handle == GPU_COARSE)
      ANSWER(uint32_t, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED);
    ANSWER(uint32_t, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED | (pool.handle == CPU_ARGUMENTS));
  case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE:
  case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_REC_GRANULE: ANSWER(size_t, 4096);
  default: return OK;
  }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                                hsa_amd_agent_memory_pool_info_t attribute, void *value) {
  if (attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO) return OK;
  ANSWER(uint32_t, 0); /* Never allowed, and no hops: a card whose memory the host cannot address. */
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags, void **address) {
  return posix_memalign(address, 4096, size) ? HSA_STATUS_ERROR_OUT_OF_RESOURCES : OK;
}

hsa_status_t hsa_amd_memory_pool_free(void *address) { return free(address), OK; }

hsa_status_t hsa_amd_memory_lock_to_pool(void *host, size_t size, hsa_agent_t *agents, int count,
                                         hsa_amd_memory_pool_t pool, uint32_t flags, void **device) {
  return *device = host, OK;
}

hsa_status_t hsa_memory_copy(void *to, const void *from, size_t size) { return memcpy(to, from, size), OK; }

hsa_status_t hsa_amd_memory_async_copy(void *to, hsa_agent_t a, const void *from, hsa_agent_t b, size_t size,
                                       uint32_t count, const hsa_signal_t *after, hsa_signal_t done) {
  return hsa_memory_copy(to, from, size);
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void *to, hsa_agent_t a, const void *from, hsa_agent_t b, size_t size,
                                                 uint32_t count, const hsa_signal_t *after, hsa_signal_t done,
                                                 hsa_amd_sdma_engine_id_t engine, bool is_forced) {
  return hsa_memory_copy(to, from, size);
}

hsa_status_t hsa_amd_memory_copy_engine_status(hsa_agent_t to, hsa_agent_t from, uint32_t *free) { return *free = 1, OK; }

/* Code. A reader, an executable's contents and a kernel object are all addresses within a copy of the file. */

hsa_status_t hsa_code_object_reader_create_from_memory(const void *file, size_t size, hsa_code_object_reader_t *reader) {
  return reader->handle = (uint64_t)memcpy(malloc(size), file, size), OK;
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t profile, hsa_default_float_rounding_mode_t rounding,
                                       const char *options, hsa_executable_t *executable) {
  return executable->handle = (uint64_t)malloc(sizeof(char *)), OK;
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t executable, hsa_agent_t agent,
                                                   hsa_code_object_reader_t reader, const char *options,
                                                   hsa_loaded_code_object_t *loaded) {
  return *(uint64_t *)executable.handle = reader.handle, OK;
}

typedef struct {
  uint32_t descriptor[16];
  const char *name;
} Kernel;

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t executable, const char *name, const hsa_agent_t *agent,
                                               hsa_executable_symbol_t *found) {
  const char *file = *(char **)executable.handle;
  const Elf64_Ehdr *header = (const void *)file;
  const Elf64_Shdr *sections = (const void *)(file + header->e_shoff);
  for (const Elf64_Shdr *table = sections; table < sections + header->e_shnum; table++) {
    const Elf64_Sym *symbols = (const void *)(file + table->sh_offset);
    for (size_t n = 0; table->sh_type == SHT_SYMTAB && n < table->sh_size / sizeof *symbols; n++) {
      if (strcmp(file + sections[table->sh_link].sh_offset + symbols[n].st_name, name)) continue;
      const Elf64_Shdr *home = sections + symbols[n].st_shndx;
      Kernel *kernel = malloc(sizeof *kernel);
      memcpy(kernel->descriptor, file + home->sh_offset + symbols[n].st_value - home->sh_addr, 64);
      kernel->name = strdup(name);
      return found->handle = (uint64_t)kernel, OK;
    }
  }
  return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t symbol, hsa_executable_symbol_info_t attribute,
                                            void *value) {
  if (attribute == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT) ANSWER(uint64_t, symbol.handle);
  if (attribute == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_DYNAMIC_CALLSTACK) ANSWER(bool, false);
  return OK;
}

/* Signals, which always read 0, and queues. A doorbell's handle is its queue, and any other signal's is odd. */

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t *agents, hsa_signal_t *signal) {
  return signal->handle = 1, OK;
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t *agents, uint64_t flags,
                                   hsa_signal_t *signal) {
  return signal->handle = 1, OK;
}

typedef struct {
  hsa_amd_signal_handler handler;
  void *argument;
} Callback;

static void *call_back(void *callback) { return ((Callback *)callback)->handler(0, ((Callback *)callback)->argument), NULL; }

/* HIP holds a lock here that the handler takes. */
hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t condition, hsa_signal_value_t value,
                                          hsa_amd_signal_handler handler, void *argument) {
  pthread_t thread;
  pthread_create(&thread, NULL, call_back, memcpy(malloc(sizeof(Callback)), &(Callback){handler, argument}, sizeof(Callback)));
  return pthread_detach(thread), OK;
}

typedef struct {
  hsa_queue_t public;
  uint64_t written, read;
} Queue;

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*on_error)(hsa_status_t, hsa_queue_t *, void *), void *data, uint32_t private_bytes,
                              uint32_t group_bytes, hsa_queue_t **result) {
  Queue *queue = calloc(1, sizeof *queue);
  queue->public = (hsa_queue_t){.base_address = calloc(size, 64), .doorbell_signal = {(uint64_t)queue}, .size = size};
  return *result = &queue->public, OK;
}

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t *queue, uint64_t count) {
  return __atomic_fetch_add(&((Queue *)queue)->written, count, __ATOMIC_SEQ_CST);
}
uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t *queue) { return ((Queue *)queue)->written; }
uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t *queue) { return ((Queue *)queue)->read; }
uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t *queue) { return ((Queue *)queue)->read; }

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t last) {
  if (signal.handle & 1) return;
  for (Queue *queue = (Queue *)signal.handle; queue->read <= (uint64_t)last; queue->read++) {
    hsa_kernel_dispatch_packet_t *packet = queue->public.base_address;
    packet += queue->read % queue->public.size;
    if ((packet->header & 255) == HSA_PACKET_TYPE_KERNEL_DISPATCH)
      on_dispatch(((Kernel *)packet->kernel_object)->name, packet);
  }
}
