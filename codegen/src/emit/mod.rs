//! Writes the trait, its client and its server stub.

mod client;
mod reflection;
mod server;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::Type;

use crate::model::{Argument, Codec, Method, Output, Service};
use crate::types::{self, at};

pub fn service(service: &Service) -> TokenStream {
    let (item, client, server) = (&service.item, client::client(service), server::server(service));
    // Handlers stay on their worker, so it does not matter that their futures may not be `Send`.
    quote!(#[allow(async_fn_in_trait)] #item #client #server)
}

/// A local variable that cannot clash with the user's names.
fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// An expression that gives the method's `&'static Method`.
fn descriptor(service: &Service, method: &Method) -> TokenStream {
    let shape = match method {
        _ if method.is_stream() => quote!(Stream),
        _ if method.is_one_way => quote!(OneWay),
        _ => quote!(Unary),
    };
    let (codec, requirement) = match method.codec {
        Codec::Bincode => (quote!(Bincode), None),
        Codec::Msgpack => (
            quote!(Msgpack),
            Some(quote_spanned!(at(&method.name)=> ::spinrpc::__private::require_msgpack!();)),
        ),
    };
    let (service, name, describe) = (&service.wire_name, &method.wire_name, describer(method));
    let idempotent = method.is_idempotent.then(|| quote!(.idempotent()));
    // A handler may read its client's items before it returns, and the client can send none until the stream is open.
    let may_fail_to_open =
        method.fallibility.result && method.is_stream() && method.incoming().is_none();
    let may_fail_to_open = may_fail_to_open.then(|| quote!(.may_fail_to_open()));
    quote!({
        #requirement
        static __METHOD: ::spinrpc::Method = ::spinrpc::Method::new(
            #service, #name, ::spinrpc::__private::Shape::#shape, ::spinrpc::__private::Codec::#codec, #describe,
        ) #idempotent #may_fail_to_open;
        &__METHOD
    })
}

/// A closure that adds the method's types to a schema, each as it is decoded.
fn describer(method: &Method) -> TokenStream {
    let schema = local("schema");
    let add = |step: &str, name: &str, ty: &Type| {
        let (step, (wire, _)) = (Ident::new(step, at(ty)), types::decoded(&schema, ty));
        quote_spanned!(at(ty)=> #schema.#step::<#wire>(#name);)
    };
    let arguments =
        method.arguments().map(|argument| add("argument", &argument.wire_name, &argument.ty));
    let incoming = method.incoming().map(|item| add("part", "incoming item", item));
    let owned = types::owned(method.output.ty());
    let output = match method.output {
        Output::Stream(_) => add("part", "outgoing item", &owned),
        _ => add("result", "the result", &owned),
    };
    quote!(|#schema| { #(#arguments)* #incoming #output })
}

/// The module with a codec's `Format` and `decode`.
fn module(codec: Codec, span: Span) -> TokenStream {
    match codec {
        Codec::Bincode => quote_spanned!(span=> ::spinrpc::__private),
        Codec::Msgpack => quote_spanned!(span=> ::spinrpc::__private::msgpack),
    }
}

/// An expression that gives the `&'static Encoder` for values that the peer takes as a `received`.
fn encoder_for(codec: Codec, received: &Type) -> TokenStream {
    let (module, bytes, digest) = (module(codec, at(received)), local("bytes"), local("digest"));
    let (wire, _) = types::decoded(&bytes, received);
    quote_spanned!(at(received)=> {
        static __ENCODER: ::spinrpc::__private::Encoder<#module::Format> = ::spinrpc::__private::Encoder::new(
            ::spinrpc::__private::find::<#wire>,
            |#bytes, #digest| #digest.of(&#module::decode::<#wire>(#bytes)?),
        );
        &__ENCODER
    })
}

/// An expression that appends `value`, which is a result or an item of type `ty`, to `buffer`.
fn encode(codec: Codec, buffer: &Ident, value: &str, ty: &Type) -> TokenStream {
    let encoder = encoder_for(codec, &types::owned(ty));
    let value = types::encoded(&Ident::new(value, at(ty)), ty);
    quote_spanned!(at(ty)=> ::spinrpc::__private::Encoder::encode(#encoder, #buffer, #value))
}

/// An expression that appends the method's arguments, which are in the variables `values`, to `request`.
fn encode_arguments(method: &Method, request: &Ident, values: &[impl ToTokens]) -> TokenStream {
    let arguments = method.arguments().zip(values).map(|(Argument { wire_name, ty, .. }, value)| {
        let (encoder, value) = (encoder_for(method.codec, ty), types::encoded(value, ty));
        quote_spanned!(at(ty)=> ::spinrpc::__private::Encoder::argument(#encoder, #request, #wire_name, #value)?;)
    });
    let count = values.len();
    let begin = (method.codec == Codec::Msgpack).then(|| {
        quote_spanned!(at(&method.name)=> ::spinrpc::__private::msgpack::begin_arguments(#request, #count)?;)
    });
    quote!({ let _ = &#request; #begin #(#arguments)* ::core::result::Result::Ok(()) })
}

/// A closure that appends a `&ty` to a buffer.
fn encoder(codec: Codec, ty: &Type) -> TokenStream {
    let (buffer, value) = (local("buffer"), local("value"));
    let encode = encode(codec, &buffer, "value", ty);
    quote!(|#buffer, #value| #encode)
}

/// A closure that reads a `ty`, which borrows nothing.
fn decoder(codec: Codec, ty: &Type) -> TokenStream {
    let (module, bytes, value) = (module(codec, at(ty)), local("bytes"), local("value"));
    let (wire, result) = types::decoded(&value, ty);
    let decode = quote_spanned!(at(ty)=> #module::decode::<#wire>(#bytes));
    quote!(|#bytes| {
        let #value = #decode?;
        ::core::result::Result::Ok(#result)
    })
}
