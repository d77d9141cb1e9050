moraine_room(tiers moraine_io moraine_cpu PkgConfig::XXHASH)
target_link_libraries(moraine_tiers PRIVATE PkgConfig::CRYPTO)
