target_compile_definitions(generator_test PRIVATE FUSELINE_FILES="${PROJECT_SOURCE_DIR}/tests/files")
