/* This moves the static initialisers to where dlopen will not run them, so that host.c can. Those
 * that have a priority stay, as the sanitizers' own are among them. */
SECTIONS {
  .fx_initialisers : ALIGN(8) {
    HIDDEN(fx_initialisers = .);
    KEEP(*(.init_array))
    HIDDEN(fx_initialisers_end = .);
  }
} INSERT BEFORE .data;
