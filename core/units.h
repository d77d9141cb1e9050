#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace moraine {

inline constexpr uint64_t kKiB = 1024, kMiB = 1024 * kKiB, kGiB = 1024 * kMiB;
inline constexpr double kGigabyte = 1e9;  // rates are decimal

// Such as "1 core" or "2 cores".
std::string format_count(int64_t count, std::string_view noun);
// Such as "1.5 GiB".
std::string format_bytes(uint64_t bytes);
// Such as "25.1 GB/s" or "50 MB/s".
std::string format_rate(double bytes_a_second);

}  // namespace moraine
