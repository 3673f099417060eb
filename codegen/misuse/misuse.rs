//! Each misuse of `#[service]` gives an error on the user's own line.

#[test]
fn the_macro_reports_every_misuse_where_it_stands() {
    trybuild::TestCases::new().compile_fail("cases/*.rs");
}
