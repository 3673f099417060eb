#![no_main]

use spinrpc::Address;

// What an address prints as must be read as the same address.
libfuzzer_sys::fuzz_target!(|query: &str| {
    for address in
        Address::parse_list(&format!("tcp://host:1?tls_ca=a&{query}")).unwrap_or_default()
    {
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    }
});
