//! Recognises code that an ordinary build leaves out.

use quote::ToTokens;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Attribute, Meta, MetaList, Token};

/// Whether the attributes in front of an item, a statement, a field or the like make it test-only.
pub fn is_test_only(node: &impl ToTokens) -> bool {
    let leading_attributes = |input: ParseStream| {
        let attributes = Attribute::parse_outer(input)?;
        input.parse::<proc_macro2::TokenStream>()?;
        Ok(attributes)
    };
    leading_attributes.parse2(node.to_token_stream()).is_ok_and(|found| marks_test_only(&found))
}

/// Whether one of the attributes is `test`, or a `cfg` that holds only for tests or fuzzing.
pub fn marks_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => operands(list).contains(&Some(false)),
        other => other.path().is_ident("test"),
    })
}

/// Evaluates a `cfg` predicate for an ordinary build. `None` means that builds differ.
fn evaluate(predicate: &Meta) -> Option<bool> {
    let name = predicate.path().get_ident()?.to_string();
    let Meta::List(list) = predicate else {
        let text = predicate.to_token_stream().to_string();
        return matches!(&*text, "test" | "doctest" | r#"feature = "fuzzing""#).then_some(false);
    };
    let values = operands(list);
    let deciding_value = match &*name {
        "not" => return values.first()?.map(|value| !value),
        "all" => false,
        "any" => true,
        _ => return None,
    };
    if values.contains(&Some(deciding_value)) {
        return Some(deciding_value);
    }
    (!values.contains(&None)).then_some(!deciding_value)
}

fn operands(list: &MetaList) -> Vec<Option<bool>> {
    match list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated) {
        Ok(predicates) => predicates.iter().map(evaluate).collect(),
        Err(_) => vec![None],
    }
}
