moraine_room(engine moraine_experts moraine_tiers moraine_cuda_loader nlohmann_json::nlohmann_json PkgConfig::PCRE2
             PkgConfig::UTF8PROC)
