#pragma once

// All of anybatch's public API.
#include "anybatch/batch.hpp"
#include "anybatch/detect.hpp"
#include "anybatch/engine.hpp"
#include "anybatch/error.hpp"
#include "anybatch/image.hpp"
#include "anybatch/listener.hpp"
#include "anybatch/operators.hpp"
#include "anybatch/options.hpp"
#include "anybatch/report.hpp"
#include "anybatch/tensor.hpp"
