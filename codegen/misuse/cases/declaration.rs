#[spinrpc::service]
struct NotATrait;

#[spinrpc::service(name = "x")]
trait Shape<T> {
    const LIMIT: usize;
    type Item;
}

#[spinrpc::service]
trait Methods {
    fn new(&self);
    fn connect(&self);
    fn no_receiver();
    fn exclusive(&mut self);
    fn by_value(self);
    fn generic<T>(&self, value: T);
    unsafe fn dangerous(&self);
    fn opaque(&self, value: impl Into<u8>) -> Option<impl Clone>;
    fn out_parameter(&self, buffer: &mut Vec<u8>);
    fn own_type(&self) -> Box<Self>;
    fn conditional(&self, #[cfg(unix)] value: u8);
}

fn main() {}
