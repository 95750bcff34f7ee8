#include "memory.h"

namespace jax_flash::simulator {

template <class Visit>
char* SharedMemory::visit_words(uint32_t offset, uint32_t size, Visit visit) {
  const int64_t begin = int64_t(offset) - kDynamicSharedOffset;
  char* const data =
      Buffer{bytes_.data(), bytes_.size(), true}.access(begin, size, Access::kRead, "shared memory");
  for (uint32_t index = begin / 4, end = (begin + size + 3) / 4; index < end; ++index)
    visit(words_[index], 4 * index);
  return data;
}

void SharedMemory::check_hazard(const Word& word, uint32_t offset, Access access) {
  const bool is_write = access == Access::kWrite;
  if (word.has_pending_write || (is_write && word.pending_read_count)) [[unlikely]] {
    fail("hazard: ", is_write ? "write to" : "read of", " shared memory at offset ", offset,
         ", which is still being ", word.has_pending_write ? "written" : "read",
         " by the asynchronous operation at ", format_location(word.holder));
  }
}

char* SharedMemory::access(uint32_t offset, uint32_t size, Access access) {
  return visit_words(offset, size, [&](Word& word, uint32_t word_offset) {
    check_hazard(word, word_offset, access);
    if (access == Access::kWrite) word.unfenced_until = fence_count_ + 1;
  });
}

char* SharedMemory::hold(uint32_t offset, uint32_t size, Access access, const SourceLocation* holder) {
  return visit_words(offset, size, [&](Word& word, uint32_t word_offset) {
    check_hazard(word, word_offset, access);
    word.holder = holder;
    if (access == Access::kWrite) {
      word.has_pending_write = true, word.unfenced_until = 0;
    } else if (++word.pending_read_count, word.unfenced_until > fence_count_) [[unlikely]] {
      fail("hazard: the async proxy reads shared memory at offset ", word_offset,
           " with no fence.proxy.async since the last store to it");
    }
  });
}

void SharedMemory::release(uint32_t offset, uint32_t size, Access access) {
  visit_words(offset, size, [&](Word& word, uint32_t) {
    if (access == Access::kWrite) {
      word.has_pending_write = false;
    } else {
      --word.pending_read_count;
    }
  });
}

}  // namespace jax_flash::simulator
