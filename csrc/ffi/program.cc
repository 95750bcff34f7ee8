#include "program.h"

#include <cstring>
#include <stdexcept>

namespace jax_flash {
namespace {

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(std::string("bad launch description: ") + otherwise);
}

bool fits(uint64_t offset, uint64_t bytes, uint64_t capacity) {
  return offset <= capacity && bytes <= capacity - offset;
}

// As zlib's.
uint32_t crc32(std::string_view bytes) {
  uint32_t sum = ~0u;
  for (const unsigned char byte : bytes) {
    sum ^= byte;
    for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ sum % 2 * 0xedb88320;
  }
  return ~sum;
}

// Numbers are little-endian 64-bit words. Strings and lists start with their length.
class Decoder {
 public:
  explicit Decoder(std::string_view description) : rest_(description) {}

  Program read_program() {
    const uint64_t version = read_word();
    require(version >= 1 && version <= kProgramVersion,
            "it was written by an incompatible version of jax_flash");
    const uint64_t checksum = read_word();
    require(checksum == crc32(rest_), "it is damaged");
    buffer_bytes_ = read_words<uint64_t>();
    Program program{buffer_bytes_, read_list([&] { return read_command(); })};
    require(rest_.empty(), "bytes follow its last command");
    return program;
  }

 private:
  enum CommandKind : uint64_t { kFill, kLaunch, kAlias };

  std::string_view read_bytes(uint64_t bytes) {
    require(bytes <= rest_.size(), "it is cut short");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  template <class T = uint64_t>
  T read_word() {
    uint64_t value;
    std::memcpy(&value, read_bytes(sizeof value).data(), sizeof value);
    return static_cast<T>(value);
  }

  std::string read_string() { return std::string(read_bytes(read_word())); }

  template <class Read>
  std::vector<std::invoke_result_t<Read>> read_list(Read read) {
    std::vector<std::invoke_result_t<Read>> items;
    for (uint64_t left = read_word(); left > 0; --left) items.push_back(read());
    return items;
  }

  template <class T>
  std::vector<T> read_words() {
    return read_list([&] { return read_word<T>(); });
  }

  BufferNumber read_buffer() {
    const BufferNumber buffer = read_word();
    require(buffer < buffer_bytes_.size(), "it names a buffer that the call lacks");
    return buffer;
  }

  template <class Parameter>
  uint64_t read_position(const Launch& launch) {
    const uint64_t position = read_word();
    require(fits(position, sizeof(Parameter), launch.parameters.size()) && position % alignof(Parameter) == 0,
            "a parameter is misplaced");
    return position;
  }

  TensorMapParameter read_tensor_map(const Launch& launch) {
    TensorMapParameter map{read_position<CUtensorMap>(launch),
                           read_buffer(),
                           read_word<CUtensorMapDataType>(),
                           read_word<CUtensorMapSwizzle>(),
                           read_words<cuuint64_t>(),
                           read_words<cuuint64_t>(),
                           read_words<cuuint32_t>()};
    const size_t rank = map.extents.size();
    require(rank <= 5 && map.strides.size() + 1 == rank && map.box.size() == rank,
            "a tensor map is malformed");
    return map;
  }

  Alias read_alias() {
    const Alias alias{read_buffer(), read_buffer()};
    require(buffer_bytes_[alias.operand] == buffer_bytes_[alias.result], "aliased buffers differ in size");
    return alias;
  }

  Command read_command() {
    const CommandKind kind = read_word<CommandKind>();
    if (kind == kFill) return Fill{read_buffer(), read_word<unsigned char>()};
    if (kind == kAlias) return read_alias();
    require(kind == kLaunch, "a command is of an unknown kind");
    Launch launch{read_string(),         read_string(),         read_word<unsigned>(), read_word<unsigned>(),
                  read_word<unsigned>(), read_word<unsigned>(), read_word<bool>(),     read_string()};
    require(launch.parameters.size() <= kMaxParameterBytes, "a kernel has too many parameters");
    launch.pointers =
        read_list([&] { return PointerParameter{read_position<void*>(launch), read_buffer()}; });
    launch.tensor_maps = read_list([&] { return read_tensor_map(launch); });
    return launch;
  }

  std::string_view rest_;
  std::vector<uint64_t> buffer_bytes_;
};

}  // namespace

Program decode(std::string_view description) { return Decoder(description).read_program(); }

}  // namespace jax_flash
