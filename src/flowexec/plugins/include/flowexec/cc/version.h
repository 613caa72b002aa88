/* The TensorFlow whose spellings a source should choose. Valid as C too. */
#pragma once

#ifndef TF_MAJOR_VERSION
#define TF_MAJOR_VERSION 2
#endif
#ifndef TF_MINOR_VERSION
#define TF_MINOR_VERSION 22
#endif
#ifndef TF_PATCH_VERSION
#define TF_PATCH_VERSION 0
#endif
#ifndef TF_VERSION_SUFFIX
#define TF_VERSION_SUFFIX ""
#endif

#define TF_STR_HELPER(...) #__VA_ARGS__
#define TF_STR(...) TF_STR_HELPER(__VA_ARGS__)
#define TF_VERSION_STRING                                                             \
  (TF_STR(TF_MAJOR_VERSION) "." TF_STR(TF_MINOR_VERSION) "." TF_STR(TF_PATCH_VERSION) \
       TF_VERSION_SUFFIX)

#define TF_GRAPH_DEF_VERSION_MIN_PRODUCER 0
#define TF_GRAPH_DEF_VERSION_MIN_CONSUMER 0
#define TF_GRAPH_DEF_VERSION 2474
