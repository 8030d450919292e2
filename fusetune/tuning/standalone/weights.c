// Read a model's weights, and refuse any but the export's own.

// zlib's CRC-32, eight bytes at a time, for a little-endian processor.
static uint32_t crc32_of(const unsigned char* data, size_t bytes) {
  uint32_t table[8][256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (int bit = 0; bit < 64; ++bit) table[bit / 8][byte] = value = value >> 1 ^ (value & 1 ? 0xedb88320 : 0);
  }
  for (; bytes >= 8; data += 8, bytes -= 8) {
    uint32_t low;
    memcpy(&low, data, 4);
    low ^= crc;
    crc = table[0][data[7]] ^ table[1][data[6]] ^ table[2][data[5]] ^ table[3][data[4]];
    crc ^= table[4][low >> 24] ^ table[5][low >> 16 & 255] ^ table[6][low >> 8 & 255] ^ table[7][low & 255];
  }
  while (bytes--) crc = crc >> 8 ^ table[0][(crc ^ *data++) & 255];
  return ~crc;
}

static int check_length(const Build* build, const char* name, int64_t bytes) {
  if (bytes == build->weights_bytes) return 0;
  return fail(PREFIX_ERROR_WEIGHTS, "%s has %" PRId64 " bytes, and this export's %s has %" PRId64 ".", name, bytes,
              build->weights_file, build->weights_bytes);
}

static int check_content(const Build* build, const char* name, const void* data) {
  if (crc32_of(data, build->weights_bytes) == build->weights_crc) return 0;
  return fail(PREFIX_ERROR_WEIGHTS, "%s is damaged, or is not this export's %s.", name, build->weights_file);
}

static int read_file(const Build* build, const char* path, FILE* file, void** owned) {
  TRY(!(*owned = allocate_on_host(build->weights_bytes)));
  TRY(check_length(build, path, fread(*owned, 1, build->weights_bytes, file)));
  return check_content(build, path, *owned);
}

// Sets `owned` to the weights if they come from a file. The caller frees that, even on failure.
static int find_weights(const Build* build, const prefix_options* options, void** owned) {
  const char* path = options->weights_path;
  if (!path == !options->weights)
    return fail(path ? PREFIX_ERROR_ARGUMENT : PREFIX_ERROR_WEIGHTS, "A model needs either weights_path or weights.");
  if (!path) {
    TRY(check_length(build, "options.weights", options->weights_bytes));
    return check_content(build, "options.weights", options->weights);
  }
  char within[4096];
  struct stat found;
  if (!stat(path, &found) && S_ISDIR(found.st_mode)) {
    snprintf(within, sizeof within, "%s/%s", path, build->weights_file);
    path = within;
  }
  if (stat(path, &found)) return fail(PREFIX_ERROR_WEIGHTS, "Can't read %s: %m.", path);
  TRY(check_length(build, path, found.st_size));
  FILE* file = fopen(path, "rbe");
  if (!file) return fail(PREFIX_ERROR_WEIGHTS, "Can't read %s: %m.", path);
  const int failed = read_file(build, path, file, owned);
  fclose(file);
  return failed;
}
